"""Between padded batches (B, S, ...) and packed rows (T, ...). All of it is differentiable."""

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` in the rows `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Returns (rows, their indices in the flattened batch, cu_seqlens, the longest length, the used lengths).

    Both masks (B, S) select rows. Only those of `attention_mask` count as used.
    """
    used = attention_mask != 0
    selected = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, selected, selected.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, for rows of the batch that each hold several sequences. The mask lists their lengths."""
    lengths = attention_mask_in_length
    selected = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, selected, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _packed(hidden_states: Tensor, selected: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = selected.flatten().nonzero()[:, 0]
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if lengths.numel() else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, longest
