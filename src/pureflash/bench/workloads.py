"""A workload: its inputs, the work that it holds, and the check of a result."""

import dataclasses
import itertools
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    """Attention over sequences with so many keys. If their lengths differ, they are packed."""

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
    queries: int = 0  # of each sequence, if not as many as its keys
    mask: str = ""  # "padding" (B, 1, 1, Sk), "causal padding" (B, 1, Sq, Sk), or an additive "bias" (1, H, Sq, Sk)
    dropout: float = 0.0
    softcap: float = 0.0

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return tuple(self.queries or length for length in self.lengths)

    @property
    def flops(self) -> float | None:
        """Of the scores in the window only. The backward pass counts as 2.5 forward passes."""
        pairs = 0.0
        for queries, length in zip(self.query_lengths, self.lengths, strict=True):
            beyond_window = max(length - self.window - 1, 0) if self.window >= 0 else 0
            pairs += queries * length - self.causal * queries**2 / 2 - beyond_window**2 / 2
        return 4 * pairs * self.heads * self.dim * (2.5 if self.backward else 1)

    @property
    def bytes(self) -> float | None:
        """Read from memory, for workloads that are bound by that."""
        return None

    def inputs(self, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        like: dict[str, Any] = {"device": device, "dtype": self.dtype, "generator": generator}

        def sample(lengths: tuple[int, ...], heads: int) -> Tensor:
            shape = *((sum(lengths),) if self.packed else (len(lengths), lengths[0])), heads, self.dim
            x = torch.randn(shape, **like)
            return x * torch.randint(1, 5, shape, **like) if self.peaked else x

        given = {"causal": self.causal, "dropout_p": self.dropout, "softcap": self.softcap}
        options: dict[str, Any] = {name: value for name, value in given.items() if value} | self.packing(device)
        if self.window >= 0:
            options["window_size"] = (self.window, 0 if self.causal else -1)
        if self.mask:
            options["attn_mask"] = self._mask(like)
        queries, keys = (self.query_lengths, self.heads), (self.lengths, self.key_heads)
        q, k, v = sample(*queries), sample(*keys), sample(*keys)
        return Inputs(q, k, v, options, sample(*queries) if self.backward else None)

    def _mask(self, like: dict[str, Any]) -> Tensor:
        batch, len_q, len_k = len(self.lengths), self.query_lengths[0], self.lengths[0]
        if self.mask == "bias":
            return torch.randn((1, self.heads, len_q, len_k), **like)
        used = torch.linspace(len_k, len_k // 2, batch, device=like["device"]).view(batch, 1, 1, 1)
        padding = torch.arange(len_k, device=used.device) < used
        return padding if self.mask == "padding" else padding.expand(batch, 1, len_q, len_k).tril()

    def packing(self, device: torch.device) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for side, lengths in (("q", self.query_lengths), ("k", self.lengths)) if self.packed else ():
            offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
            options |= {f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": max(lengths)}
        return options

    def copies(self, inputs: Inputs) -> list[Inputs]:
        """Inputs for the timed calls to take in turn."""
        return [inputs]

    def expected(self, inputs: Inputs) -> list[Tensor]:
        """[out], or [dq, dk, dv], from plain attention in float32 and without dropout, cast back."""
        operands = inputs.q, inputs.k, inputs.v, inputs.q if inputs.dout is None else inputs.dout
        flat = [x.flatten(0, -3) for x in operands]
        results = [torch.empty_like(x) for x in flat[: 3 if self.backward else 1]]
        lengths = torch.tensor([self.query_lengths, self.lengths], device=inputs.q.device)
        starts, mask = lengths.cumsum(1) - lengths, inputs.options.get("attn_mask")
        for length in set(self.lengths):  # sequences of one length are a batch
            chosen, len_q = (lengths[1] == length).nonzero()[:, 0], self.queries or length
            at_q, at_k = (starts[i, chosen, None] + torch.arange(n).to(chosen) for i, n in enumerate((len_q, length)))
            q, k, v, dout = (x[at].float() for x, at in zip(flat, (at_q, at_k, at_k, at_q), strict=True))
            leaves, out = [x.requires_grad_(self.backward) for x in (q, k, v)], torch.empty_like(q)
            for rows in torch.arange(len_q).to(chosen).split(max(_SCORES // (len(chosen) * self.heads * length), 1)):
                bias = additive(self.visible(rows + length - len_q, length), q.dtype)
                if mask is not None:
                    bias = bias + additive(mask.expand(-1, -1, len_q, -1)[:, :, rows], q.dtype)
                part = plain_attention(q[:, rows], k, v, bias, self.softcap)
                out[:, rows] = part.detach()
                if self.backward:
                    part.backward(dout[:, rows])
            parts: list[Any] = [x.grad for x in leaves] if self.backward else [out]
            for result, at, part in zip(results, (at_q, at_k, at_k), parts, strict=False):
                result[at] = part.to(self.dtype)
        return [x.view(like.shape) for x, like in zip(results, inputs[:3], strict=False)]

    def visible(self, positions: Tensor, length: int) -> Tensor:
        behind = positions[:, None] - torch.arange(length, device=positions.device)
        return ((behind >= 0) | (not self.causal)) & ((behind <= self.window) | (self.window < 0))


def log_normal_lengths(draw: random.Random, tokens: int, longest: int, median: int) -> list[int]:
    """From 8 to `longest`, until there are at least so many tokens."""
    lengths: list[int] = []
    while sum(lengths) < tokens:
        lengths.append(min(max(round(median * draw.lognormvariate(0, 1.2)), 8), longest))
    return lengths


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)).to(dtype)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float = 0.0, softcap: float = 0.0) -> Tensor:
    """For (..., rows, heads, channels)."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q * q.shape[-1] ** -0.5, k)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return torch.einsum("...hqk,...khd->...qhd", (scores + bias).softmax(-1), v)


def compare(results: list[Tensor], expected: list[Tensor], dropout: float = 0.0) -> tuple[bool, float]:
    """(whether all are close and finite, the largest difference). Under dropout they must be right on average."""
    pairs = [(a.float(), b.float()) for a, b in zip(results, expected, strict=True)]
    for result, reference in pairs:
        if result.shape != reference.shape:
            raise ValueError(f"it returned shape {tuple(result.shape)}, not {tuple(reference.shape)}")
    if dropout:  # weighed by sign alone, or the few large numbers of a causal call's first rows would decide
        close = all(abs((a * b.sign()).sum() / b.abs().sum() - 1) < TOLERANCE for a, b in pairs)
    else:
        close = all(torch.allclose(a, b, rtol=TOLERANCE, atol=TOLERANCE) for a, b in pairs)
    return close, max((a - b).abs().max().item() for a, b in pairs)
