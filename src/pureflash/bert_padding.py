"""Between padded batches (B, S, ...) and packed rows (T, ...). All of it is differentiable."""

import torch
from torch import Tensor

from . import checks
from .errors import InputError


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    checks.dense("input", input, checks.RANKS[1:], "(rows, ...)")
    _check_indices(indices, input.shape[0], input.device)
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` in the rows `indices`."""
    return _spread("values", values, indices, checks.length("first_axis_dim", first_axis_dim))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Returns (rows, their indices in the flattened batch, cu_seqlens, the longest length, the used lengths).

    Both masks (B, S) select rows. Only those of `attention_mask` count as used.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
    used = attention_mask != 0
    selected = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, selected, selected.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, for rows of the batch that each hold several sequences. The mask lists their lengths."""
    name, lengths = "attention_mask_in_length", attention_mask_in_length
    _check_mask(name, lengths, hidden_states)
    checks.tensor(name, lengths, checks.INDICES, hidden_states.device)
    totals, room = lengths.sum(1, keepdim=True), lengths.shape[1]
    if ((lengths < 0) | (totals > room)).any():
        raise InputError(f"{name} must hold lengths of 0 or more, which add up to at most {room} in each row")
    selected = torch.arange(room, device=lengths.device) < totals
    return _packed(hidden_states, selected, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as padding."""
    batch, seqlen = checks.length("batch", batch), checks.length("seqlen", seqlen)
    return _spread("hidden_states", hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _spread(name: str, values: Tensor, indices: Tensor, rows: int) -> Tensor:
    checks.dense(name, values, checks.RANKS[1:], "(rows, ...)")
    _check_indices(indices, rows, values.device)
    if indices.shape[0] != values.shape[0]:
        raise InputError(f"indices has {indices.shape[0]} entries; it must have one for each row of {name}")
    return values.new_zeros((rows, *values.shape[1:])).index_put_((indices,), values)


def _check_indices(indices: Tensor, rows: int, device: torch.device) -> None:
    checks.dense("indices", indices, (1,), "(rows,)")
    checks.tensor("indices", indices, checks.INDICES, indices.device if indices.is_cpu else device)
    checks.within("indices", indices, rows - 1, f"one of the {rows} rows")


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    checks.dense("hidden_states", hidden_states, checks.RANKS[2:], "(batch, length, ...)")
    checks.dense(name, mask, (2,), "(batch, length)")
    checks.shaped(name, mask, hidden_states.shape[:2], mask.dtype, hidden_states.device)


def _packed(hidden_states: Tensor, selected: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = selected.flatten().nonzero()[:, 0]
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if lengths.numel() else 0
    return hidden_states.flatten(0, 1).index_select(0, indices), indices, cu_seqlens, longest
