"""The calls that `pureflash check` makes, and what plain PyTorch gives for them."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from ..fa2 import flash_attn_func, flash_attn_varlen_func
from ..kvcache import flash_attn_with_kvcache

HEADS, KEY_HEADS, PAGE = 4, 2, 16


@dataclasses.dataclass(frozen=True)
class Trial:
    """Its q, k and v hold the rows of all sequences, one after another."""

    name: str
    lengths: tuple[tuple[int, int], ...]  # each sequence's queries and keys
    layout: str = "dense"  # or "packed", or "paged", where the last key of each sequence is new
    dtype: torch.dtype = torch.bfloat16
    dim: int = 64
    causal: bool = False
    window: int = -1  # keys to the left
    softcap: float = 0.0
    masked: bool = False

    def inputs(self) -> list[Tensor]:
        """q, k, v and the output's gradient."""
        generator, (queries, keys) = torch.Generator().manual_seed(0), map(sum, zip(*self.lengths, strict=True))
        shapes = (queries, HEADS), (keys, KEY_HEADS), (keys, KEY_HEADS), (queries, HEADS)
        return [torch.randn(*shape, self.dim, generator=generator).to(self.dtype) for shape in shapes]

    def ours(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options: dict[str, Any] = {"causal": self.causal, "window_size": (self.window, -1), "softcap": self.softcap}
        if self.layout == "packed":
            sides = list(zip(*self.lengths, strict=True))
            cu_q, cu_k = (q.new_tensor([0, *itertools.accumulate(side)], dtype=torch.int32) for side in sides)
            return flash_attn_varlen_func(q, k, v, cu_q, cu_k, max(sides[0]), max(sides[1]), **options)
        batch, (len_q, len_k) = len(self.lengths), self.lengths[0]
        q, k, v = (x.unflatten(0, (batch, -1)) for x in (q, k, v))
        if self.layout == "dense":
            mask = _pattern(len_q, len_k).to(q.device) if self.masked else None
            return flash_attn_func(q, k, v, attn_mask=mask, **options).flatten(0, 1)
        # The pages lie in reverse, and the new key's slot holds NaN until the call fills it.
        k_cache, v_cache = (x.reshape(-1, PAGE, KEY_HEADS, self.dim).flip(0) for x in (k, v))
        table = torch.arange(len(k_cache), dtype=torch.int32, device=q.device).flip(0).view(batch, -1)
        k_cache[table[:, -1], -1] = v_cache[table[:, -1], -1] = torch.nan
        options |= {"cache_seqlens": len_k - 1, "block_table": table}
        return flash_attn_with_kvcache(q, k_cache, v_cache, k[:, -1:], v[:, -1:], **options).flatten(0, 1)

    def plain(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Every step in the inputs' type."""
        queries, keys = zip(*self.lengths, strict=True)
        k, v = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (k, v))
        return torch.cat(list(map(self._one_sequence, q.split(queries), k.split(keys), v.split(keys))))

    def _one_sequence(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        visible = _pattern(len(q), len(k)) if self.masked else torch.ones(len(q), len(k), dtype=torch.bool)
        if self.causal:
            visible = visible.tril(len(k) - len(q))
        if self.window >= 0:
            visible = visible.triu(len(k) - len(q) - self.window)
        scores = q.transpose(0, 1) @ k.permute(1, 2, 0) * self.dim**-0.5
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        return (scores.where(visible, -torch.inf).softmax(-1) @ v.transpose(0, 1)).transpose(0, 1)


def _pattern(queries: int, keys: int) -> Tensor:
    return (torch.arange(queries)[:, None] + torch.arange(keys)) % 3 > 0


_TWO = ((200, 200),) * 2
# On a GPU, each type, head size, layout, softcap or mask costs a compile.
TRIALS = (
    Trial("dense", _TWO),
    Trial("causal, more keys", ((130, 333),), causal=True),
    Trial("window", _TWO, causal=True, window=70),
    Trial("head size 128", _TWO, dim=128, causal=True),
    Trial("packed", ((150, 150), (1, 40), (77, 200)), "packed", causal=True),
    Trial("softcap", _TWO, softcap=2.0),
    Trial("attn_mask", _TWO, masked=True),
    Trial("paged decode", ((1, 40 * PAGE),) * 3, "paged", causal=True),
    Trial("float16", _TWO, dtype=torch.float16, causal=True),
    Trial("float32", _TWO, dtype=torch.float32, causal=True),
)
