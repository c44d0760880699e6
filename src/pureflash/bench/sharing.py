"""A decode step of sequences that share a prefix. Every contender reads the same pages through the same table."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from .decoding import DecodeStep
from .workloads import Inputs


@dataclasses.dataclass(frozen=True)
class SharedStep(DecodeStep):
    """The lengths are equal, and count the `prefix`."""

    prefix: int = 0

    @property
    def keys(self) -> int:
        return sum(self.lengths) - (len(self.lengths) - 1) * self.prefix

    def inputs(self, device: torch.device) -> Inputs:
        generator, batch, pages = torch.Generator(device).manual_seed(0), len(self.lengths), self.keys // self.page
        shapes = (batch, 1, self.heads), *[(pages, self.page, self.key_heads)] * 2
        q, k, v = (torch.randn((*s, self.dim), device=device, dtype=self.dtype, generator=generator) for s in shapes)
        places = torch.randperm(pages, device=device, generator=generator).int()
        shared, own = places.tensor_split([self.prefix // self.page])
        table = torch.cat([shared.expand(batch, -1), own.view(batch, -1)], 1)
        return Inputs(q, k, v, {"cache_seqlens": table.new_tensor(self.lengths), "block_table": table})

    def sequences(self, inputs: Inputs, cache: Tensor) -> Iterable[Tensor]:
        return (cache[pages].flatten(0, 1) for pages in inputs.options["block_table"])

    def paged(self, inputs: Inputs) -> Inputs:
        return inputs._replace(options=inputs.options | {"shared_prefix_len": self.prefix})
