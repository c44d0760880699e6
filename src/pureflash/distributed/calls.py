"""The checks of an attention call on shards."""

from typing import Any

from torch import Tensor

from .. import checks
from ..errors import InputError
from ..problem import Problem
from .layouts import Layout, check_rows


def describe(
    call: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], layout: Layout | None
) -> tuple[Problem, Layout]:
    """The problem of this rank's queries and keys alone. What the ranks must share goes into `call`.

    `options` is (softmax_scale, causal, window_size, softcap, deterministic).
    """
    softmax_scale, causal, window_size, softcap, deterministic = options
    problem = checks.describe(q, k, v, None, 0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    window = problem.window_left, problem.window_right
    if layout is None and window == (-1, -1):
        layout = "contiguous"  # the rows' order does not count
    if layout is None:
        raise InputError('a causal mask or window needs the shards\' layout: pass layout="zigzag" or "contiguous"')
    check_rows("q", q, 1, layout)
    check_rows("k", k, 1, layout)
    call.update(q=problem.q, k=problem.k, v=problem.v, layout=layout, softmax_scale=problem.scale)
    call.update(causal=bool(causal), window_size=window, softcap=problem.softcap, deterministic=problem.deterministic)
    return problem, layout
