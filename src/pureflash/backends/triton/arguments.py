"""The records that the portable kernels are given."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..shared.launch import Aligned, Wide
from ..shared.scores import Alterations
from ..shared.sequences import Batch


class Strided(NamedTuple):
    """Rows of heads. `outer` steps through a dense batch or through pages, and is 0 for packed rows."""

    ptr: Aligned
    outer: Wide
    row: Wide
    head: Wide
    dim: int


class Dropout(NamedTuple):
    rng_state_ptr: Tensor | None
    threshold: int
    gain: float


class Call(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    batch: Batch
    how: Alterations
    dropout: Dropout
    heads: int
    key_heads: int
    window_left: int
    window_right: int


@dataclasses.dataclass(frozen=True)
class Variant:
    block_m: int  # query rows of a tile
    block_n: int  # keys
    warps: int
    stages: int
    block_d: int
    block_dv: int
    whole: bool  # the head sizes are the blocks' sizes
    precision: str
    scale_first: bool  # scores are scaled and altered before the softmax, which otherwise folds the scale in
    fusion: bool
    signature: tuple[torch.dtype | bool | None, ...] = dataclasses.field(repr=False)  # of the arguments that may vary

    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": self.fusion}

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        return ()
