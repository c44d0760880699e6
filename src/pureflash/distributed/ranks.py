"""This process's place in a group, and the check that all of the group make the same call."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError

_BYTES = 512  # that a rank has to describe its call
_FAILED = "failed: "


class Ranks(NamedTuple):
    group: dist.ProcessGroup | None
    mine: int
    size: int


def ranks_of(group: dist.ProcessGroup | None) -> Ranks:
    if not dist.is_initialized():
        raise InputError("there is no process group; start with torchrun and call torch.distributed.init_process_group")
    if dist.get_rank(group) < 0:
        raise InputError(f"rank {dist.get_rank()} is not in the group that it passed")
    return Ranks(group, dist.get_rank(group), dist.get_world_size(group))


@contextlib.contextmanager
def agreeing(ranks: Ranks, like: Any, check: bool) -> Iterator[dict[str, Any]]:
    """Raises on every rank if the body raised on any, or if they filled the dictionary differently.

    A rank that went on alone would wait for ever in its first transfer. `like` is the call's first argument.
    """
    call: dict[str, Any] = {}
    if not check or ranks.size == 1:
        yield call
        return
    try:
        yield call
    except Exception as error:
        _everyones(f"{_FAILED}{error}", ranks, like)
        raise
    texts = _everyones("\n".join(f"{name} = {_described(value)}" for name, value in call.items()), ranks, like)
    for rank, text in enumerate(texts):
        if text.startswith(_FAILED):
            raise InputError(f"rank {rank} {text}")
    for rank, text in enumerate(texts):
        for first, other in zip(texts[0].splitlines(), text.splitlines(), strict=False):
            if first != other:
                raise InputError(f"rank 0 has {first}, but rank {rank} has {other}; all must make the same call")


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    # The backward pass has transfers too, so all ranks must have one or none.
    gradient = "with" if value.requires_grad and torch.is_grad_enabled() else "without"
    return f"{tuple(value.shape)} {value.dtype} on {value.device.type} {gradient} a gradient"


def _everyones(text: str, ranks: Ranks, like: Any) -> list[str]:
    """`all_gather_object` would take two collectives, and NumPy."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(ranks.group).split(",")]
    kind = "cpu" if "cpu" in kinds else kinds[0]  # on the host, it does not wait for the GPU
    device = like.device if isinstance(like, Tensor) and like.device.type == kind else kind
    mine = torch.frombuffer(bytearray(text.encode()[:_BYTES].ljust(_BYTES)), dtype=torch.uint8).to(device)
    with torch.inference_mode(False):  # gloo fills it from a thread that is not in that mode
        texts = torch.empty(ranks.size, _BYTES, dtype=torch.uint8, device=device)
        dist.all_gather(list(texts), mine, ranks.group)
    return [bytes(row).decode(errors="ignore").rstrip() for row in texts.tolist()]
