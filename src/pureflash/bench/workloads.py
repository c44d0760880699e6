"""A workload: its inputs, the work that it holds, and the check of a result."""

import dataclasses
import itertools
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

TOLERANCE = 0.02  # relative and absolute, as in Hugging Face's job
_SCORES = 2**27  # that the reference holds at a time


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # keyword arguments, with the names of `flash_attn_varlen_func`
    dout: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    """Self-attention over sequences of these lengths. If they differ, they are packed."""

    name: str
    lengths: tuple[int, ...]
    heads: int
    key_heads: int
    dim: int
    dtype: torch.dtype
    causal: bool = False
    window: int = -1  # keys to the left
    backward: bool = False
    peaked: bool = False  # Hugging Face's inputs: normal samples times integers from 1 to 4

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def flops(self) -> float | None:
        """Of the visible scores only. The backward pass counts as 2.5 forward passes."""
        pairs = 0.0
        for length in self.lengths:
            beyond_window = max(length - self.window - 1, 0) if self.window >= 0 else 0
            pairs += length**2 / (2 if self.causal else 1) - beyond_window**2 / 2
        return 4 * pairs * self.heads * self.dim * (2.5 if self.backward else 1)

    @property
    def bytes(self) -> float | None:
        """Read from memory, for workloads that are bound by that."""
        return None

    def inputs(self, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        rows = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])

        def sample(heads: int) -> Tensor:
            shape, like = (*rows, heads, self.dim), {"device": device, "dtype": self.dtype, "generator": generator}
            x = torch.randn(shape, **like)  # type: ignore[call-overload]
            return x * torch.randint(1, 5, shape, **like) if self.peaked else x  # type: ignore[call-overload]

        options: dict[str, Any] = {"causal": True} if self.causal else {}
        if self.window >= 0:
            options["window_size"] = (self.window, 0 if self.causal else -1)
        options |= self.packing(self.lengths, device)
        q, k, v = sample(self.heads), sample(self.key_heads), sample(self.key_heads)
        return Inputs(q, k, v, options, sample(self.heads) if self.backward else None)

    def packing(self, query_lengths: tuple[int, ...], device: torch.device) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for side, lengths in (("q", query_lengths), ("k", self.lengths)) if self.packed else ():
            offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
            options |= {f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": max(lengths)}
        return options

    def copies(self, inputs: Inputs) -> list[Inputs]:
        """Inputs for the timed calls to take in turn."""
        return [inputs]

    def expected(self, inputs: Inputs) -> list[Tensor]:
        """[out], or [dq, dk, dv], from PyTorch's plain attention in float32, cast back."""
        q, k, v = (x.float().flatten(0, -3).clone().requires_grad_(self.backward) for x in inputs[:3])
        out = torch.empty_like(q)
        for start, length in zip(itertools.accumulate(self.lengths, initial=0), self.lengths, strict=False):
            for rows in torch.arange(length, device=q.device).split(max(_SCORES // (self.heads * length), 1)):
                keys = slice(start, start + length)
                part = plain_attention(q[start + rows], k[keys], v[keys], self.visible(rows, length))
                out[start + rows] = part.detach()
                if inputs.dout is not None:
                    part.backward(inputs.dout.flatten(0, -3)[start + rows].float())
        results = [x.grad for x in (q, k, v)] if self.backward else [out]
        return [x.view(like.shape).to(self.dtype) for x, like in zip(results, inputs, strict=False)]  # type: ignore

    def visible(self, rows: Tensor, length: int) -> Tensor:
        behind = rows[:, None] - torch.arange(length, device=rows.device)
        return (behind >= (0 if self.causal else -length)) & (behind <= (self.window if self.window >= 0 else length))


def log_normal_lengths(draw: random.Random, tokens: int, longest: int, median: int) -> list[int]:
    """From 8 to `longest`, until there are at least so many tokens."""
    lengths: list[int] = []
    while sum(lengths) < tokens:
        lengths.append(min(max(round(median * draw.lognormvariate(0, 1.2)), 8), longest))
    return lengths


def plain_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(-2, -3)


def compare(results: list[Tensor], expected: list[Tensor]) -> tuple[bool, float]:
    """(whether all are close and finite, the largest difference)."""
    pairs = list(zip(results, expected, strict=True))
    for result, reference in pairs:
        if result.shape != reference.shape:
            raise ValueError(f"it returned shape {tuple(result.shape)}, not {tuple(reference.shape)}")
    close = all(torch.allclose(a.float(), b.float(), rtol=TOLERANCE, atol=TOLERANCE) for a, b in pairs)
    return close, max((a.float() - b.float()).abs().max().item() for a, b in pairs)
