"""A decode step in which ours reads an FP8 cache, and the peers read the same numbers in the queries' type."""

import dataclasses

import torch

from ..problem import FP8
from .decoding import DecodeStep
from .workloads import Inputs

DESCALE = 2.0**-5  # a power of two, so that the queries' type holds what the cache stands for


@dataclasses.dataclass(frozen=True)
class Fp8Step(DecodeStep):
    @property
    def bytes(self) -> float:
        return super().bytes / self.dtype.itemsize

    def inputs(self, device: torch.device) -> Inputs:
        inputs = super().inputs(device)
        k, v = ((x / DESCALE).to(FP8).to(self.dtype) * DESCALE for x in (inputs.k, inputs.v))
        return inputs._replace(k=k, v=v)

    def paged(self, inputs: Inputs) -> Inputs:
        q, k, v, options, _ = super().paged(inputs)
        descale = torch.full((len(self.lengths), self.key_heads), DESCALE, dtype=torch.float32, device=q.device)
        return Inputs(
            q, (k / DESCALE).to(FP8), (v / DESCALE).to(FP8), options | {"k_descale": descale, "v_descale": descale}
        )
