"""The way of a plain dense call that is like an earlier one in all but its batch size and lengths.

Such a call has passed every check that does not look at those, and goes to the same kernel variant. Skipping the rest
halves the host's time, which is all that a short call costs.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import dispatch, ops, replay
from .checks import describe
from .problem import FP8, MAX_ROWS, is_decoding, is_short

# A backend's launch for dense (q, k, v, q's shape, k's and v's) of any lengths; None for tensors that it cannot read.
Route = Callable[[Tensor, Tensor, Tensor, Sequence[int], Sequence[int]], tuple[Tensor, Tensor] | None]
_routes: dict[tuple[Any, ...], Route | None] = {}
_asking = threading.local()


def offer(route: Route) -> None:
    """A backend tells how it serves calls like its present one."""
    getattr(_asking, "routes", []).append(route)


def attend(q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, Any, Any]) -> tuple[Tensor, Tensor] | None:
    """(out, lse), or None if the call must go the long way. `options` is (softmax_scale, causal, window_size)."""
    if not (ops.is_eager(q) and type(k) is type(v) is Tensor and q.is_cuda) or torch._C._is_any_autocast_enabled():
        return None
    if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        return None
    try:
        batch, len_q, heads, dim = q_shape = q.shape
        batch_k, len_k, key_heads, dim_k = k_shape = k.shape
        kind = q.dtype, k.dtype, v.dtype, q.get_device(), k.get_device(), v.get_device(), heads, dim, key_heads, dim_k
        key = kind, options, dispatch.forced.backend
        route = _routes.get(key)
    except (TypeError, ValueError):  # the checks will name the bad argument
        return None
    if not (batch == batch_k > 0 and 0 < len_q <= MAX_ROWS and 0 < len_k <= MAX_ROWS and v.shape == k_shape):
        return None
    if is_decoding(len_q, len_k, heads, key_heads) or is_short(max(len_q, len_k), batch, heads, dim):
        return None
    if dispatch.recorders:
        return None
    if route is not None:
        return route(q, k, v, q_shape, k_shape)
    if key in _routes or k.dtype == FP8 or not replay.is_constant(options):
        return None
    offered = _asking.routes = []
    try:
        results = dispatch.forward(describe(q, k, v, None, 0.0, *options, 0.0, None))
    finally:
        del _asking.routes
    replay.remember(_routes, key, offered[0] if offered else None)
    return results
