"""A decode step as a workload. Ours reads shuffled pages, and the peers read a contiguous cache."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from .workloads import Inputs, Workload, plain_attention

COLD_BYTES = 160e6  # read between two uses of a cache: three times an H100's L2


@dataclasses.dataclass(frozen=True)
class DecodeStep(Workload):
    """One query for each sequence, over `lengths` keys."""

    queries: int = 1
    page: int = 16

    @property
    def flops(self) -> None:
        return None

    @property
    def keys(self) -> int:
        """That must be read."""
        return sum(self.lengths)

    @property
    def bytes(self) -> float:
        return 2 * self.keys * self.key_heads * self.dim * self.dtype.itemsize

    def inputs(self, device: torch.device) -> Inputs:
        generator, batch = torch.Generator(device).manual_seed(0), len(self.lengths)
        queries, keys = ((batch,), (sum(self.lengths),)) if self.packed else ((batch, 1), (batch, self.lengths[0]))
        shapes = (*queries, self.heads), (*keys, self.key_heads), (*keys, self.key_heads)
        q, k, v = (torch.randn((*s, self.dim), device=device, dtype=self.dtype, generator=generator) for s in shapes)
        return Inputs(q, k, v, self.packing(device))

    def copies(self, inputs: Inputs) -> list[Inputs]:
        count = 1 if inputs.q.is_cpu else int(COLD_BYTES // self.bytes) + 1
        return [inputs, *(inputs._replace(k=inputs.k.clone(), v=inputs.v.clone()) for _ in range(count - 1))]

    def expected(self, inputs: Inputs) -> list[Tensor]:
        # A key head's queries are taken as rows, which spares the reference a copy of the cache for each.
        queries = inputs.q.view(-1, self.key_heads, self.heads // self.key_heads, self.dim).transpose(1, 2)
        keys, values = self.sequences(inputs, inputs.k), self.sequences(inputs, inputs.v)
        outs = [plain_attention(q.float(), k.float(), v.float()) for q, k, v in zip(queries, keys, values, strict=True)]
        return [torch.stack(outs).transpose(1, 2).reshape(inputs.q.shape).to(self.dtype)]

    def sequences(self, inputs: Inputs, cache: Tensor) -> Iterable[Tensor]:
        """Each one's keys or values."""
        return cache.flatten(0, -3).split(list(self.lengths))

    def paged(self, inputs: Inputs) -> Inputs:
        """As the arguments of `flash_attn_with_kvcache`. The lengths are whole pages."""
        counts, device = [length // self.page for length in self.lengths], inputs.q.device
        places = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        table = torch.nn.utils.rnn.pad_sequence(list(places.int().split(counts)), batch_first=True, padding_value=-1)
        k, v = (x.view(-1, self.page, *x.shape[-2:])[places.argsort().to(device)] for x in (inputs.k, inputs.v))
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        return Inputs(
            inputs.q.view(len(counts), 1, -1, self.dim),
            k,
            v,
            {"cache_seqlens": lengths, "block_table": table.to(device)},
        )
