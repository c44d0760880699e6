"""Ours and the peers, each made ready to run one workload."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import dispatch, fa2, kvcache
from .decoding import DecodeStep
from .workloads import Inputs, Workload, additive

OURS = "pureflash"
Timed = Callable[[], Any]
# Prepares what is not timed. It raises if the contender is missing or does not take the workload.
Contender = Callable[[Workload, Inputs], Timed]
aten: Any = torch.ops.aten
# Of the suites that time one against the default.
_OPTIONS = {"deterministic": "deterministic", "softmax": "fast_softmax"}


def calling(function: Callable[..., Any]) -> Contender:
    """For `function(q, k, v, **options)`, which returns the output or a tuple that starts with it."""

    def prepare(workload: Workload, inputs: Inputs) -> Timed:
        return _timed(functools.partial(function, **inputs.options), inputs[:3], inputs.dout)

    return prepare


def lineup(device: torch.device, suite: str) -> dict[str, Contender]:
    """Ours first, then the baseline."""
    if option := _OPTIONS.get(suite):
        asked = functools.partial(fa2.flash_attn_func, **{option: True})  # type: ignore[arg-type]
        return {OURS: calling(asked), "pureflash-default": _ours}
    if suite == "prefix":  # all read pages through a table
        ours = {OURS: _ours, "pureflash-no-hint": calling(kvcache.flash_attn_with_kvcache)}
        peers = {
            "fa2": _paged(_fa2, "flash_attn_with_kvcache", "cache_seqlens", "block_table"),
            "fa3": _paged(_fa3, "flash_attn_with_kvcache", "cache_seqlens", "page_table"),
            "fa4": _paged(_fa4, "flash_attn_varlen_func", "seqused_k", "page_table"),
        }
        return ours | peers if device.type == "cuda" else ours
    if device.type != "cuda":
        return {OURS: _ours, "torch-sdpa": _sdpa}
    return {
        OURS: _ours,
        "torch-fa2": calling(_torch_fa2),
        "torch-cudnn": _heads_first(aten._scaled_dot_product_cudnn_attention),
        **(
            {"torch-efficient": _heads_first(aten._scaled_dot_product_efficient_attention)} if suite == "models" else {}
        ),
        "fa2": _from_module(_fa2),
        "fa3": _from_module(_fa3),
        "fa4": _from_module(_fa4, no_limit=None),
    }


def serving_backend(workload: Workload, inputs: Inputs) -> str | None:
    """Runs the workload once more, to see where dispatch sends its last pass."""
    with dispatch.recording() as served:
        _ours(workload, inputs)()
    return served[-1] if served else None


def _ours(workload: Workload, inputs: Inputs) -> Timed:
    if not isinstance(workload, DecodeStep):
        return _from_module(lambda: fa2)(workload, inputs)
    step = calling(kvcache.flash_attn_with_kvcache)(workload, workload.paged(inputs))
    return (lambda: step()[:, 0]) if workload.packed else step


def _timed(function: Callable[..., Any], operands: tuple[Any, ...], dout: Tensor | None) -> Timed:
    if dout is None:
        return lambda: _first(function(*operands))
    leaves = [x.detach().requires_grad_() for x in operands]
    out = _first(function(*leaves))
    return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, (tuple, list)) else result


def _from_module(load: Callable[[], ModuleType], no_limit: int | None = -1) -> Contender:
    def prepare(workload: Workload, inputs: Inputs) -> Timed:
        options = dict(inputs.options)
        if "window_size" in options:
            options["window_size"] = tuple(no_limit if side < 0 else side for side in options["window_size"])
        function = load().flash_attn_varlen_func if workload.packed else load().flash_attn_func
        return calling(function)(workload, inputs._replace(options=options))

    return prepare


def _peer(*names: str) -> ModuleType:
    for name in names:
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError:
            continue
        function = getattr(module, "flash_attn_func", None)
        if function is not None and function.__module__.partition(".")[0] != OURS:  # not our stand-in for it
            return module
    raise ModuleNotFoundError("not installed")


_fa2 = functools.partial(_peer, "flash_attn")
_fa3 = functools.partial(_peer, "flash_attn_interface", "fa3_fwd_interface")
_fa4 = functools.partial(_peer, "flash_attn.cute")


def _paged(load: Callable[[], ModuleType], function: str, lengths: str, table: str) -> Contender:
    """With the peer's names for its function and those two arguments."""

    def prepare(workload: Workload, inputs: Inputs) -> Timed:
        options = {lengths: inputs.options["cache_seqlens"], table: inputs.options["block_table"]}
        return calling(getattr(load(), function))(workload, inputs._replace(options=options))

    return prepare


def _torch_fa2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    dropout_p: float = 0.0,
) -> Any:
    """The op behind `SDPBackend.FLASH_ATTENTION`. It also takes windows and packed sequences."""
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q or q.shape[1], max_seqlen_k or k.shape[1]
    left, right = window_size
    return aten._flash_attention_forward(
        q, k, v, *lengths, dropout_p, causal, False, window_size_left=left, window_size_right=right
    )


def _torch_mask(workload: Workload, inputs: Inputs) -> Tensor | None:
    """The additive mask that stands in for the options that PyTorch lacks."""
    if workload.softcap:
        raise NotImplementedError("takes no softcap")
    longest, device, mask = max(workload.lengths), inputs.q.device, inputs.options.get("attn_mask")
    if workload.packed or workload.window >= 0 or (workload.causal and workload.queries):
        keys = torch.arange(longest, device=device)
        mask = workload.visible(keys[-workload.queries :], longest) & _used(workload, device)[:, None, None]
    return None if mask is None else additive(mask, workload.dtype)


def _used(workload: Workload, device: torch.device) -> Tensor:
    return torch.arange(max(workload.lengths), device=device) < torch.tensor(workload.lengths, device=device)[:, None]


def _heads_first(op: Callable[..., Any]) -> Contender:
    """For one of the ops behind `scaled_dot_product_attention`."""

    def prepare(workload: Workload, inputs: Inputs) -> Timed:
        if workload.packed or workload.window >= 0:
            raise NotImplementedError("takes no packed sequences and no window")
        # Its op checks neither: it misreads float32, and the backward pass can crash the process.
        if op is aten._scaled_dot_product_cudnn_attention and (
            workload.dtype == torch.float32 or (workload.backward and workload.dim > 256)
        ):
            raise NotImplementedError("takes no float32, and no backward pass above head size 256")
        if op is aten._scaled_dot_product_efficient_attention and workload.heads != workload.key_heads:
            raise NotImplementedError("takes no grouped heads")
        if op is aten._scaled_dot_product_efficient_attention and workload.dropout and workload.backward:
            raise NotImplementedError("its seed is on the host, where a captured backward pass cannot read it")
        (batch, len_q, heads, _), mask = inputs.q.shape, _torch_mask(workload, inputs)
        if mask is not None and op is aten._scaled_dot_product_efficient_attention:
            mask = mask.expand(batch, heads, len_q, -1)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            options = mask, q.requires_grad, workload.dropout, workload.causal and mask is None
            return op(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *options)[0].transpose(1, 2)

        return _timed(attend, inputs[:3], inputs.dout)

    return prepare


def _sdpa(workload: Workload, inputs: Inputs) -> Timed:
    """Packed sequences are padded beforehand."""
    mask, used = _torch_mask(workload, inputs), _used(workload, inputs.q.device)

    def attend(*operands: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in operands)
        options = {"is_causal": workload.causal and mask is None, "enable_gqa": workload.heads != workload.key_heads}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, workload.dropout, **options).transpose(
            1, 2
        )

    if not workload.packed:
        return _timed(attend, inputs[:3], inputs.dout)

    def padded(x: Tensor) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(x.split(list(workload.lengths))), batch_first=True)

    timed = _timed(attend, tuple(map(padded, inputs[:3])), None if inputs.dout is None else padded(inputs.dout))
    return lambda: [x[used] for x in as_list(timed())]


def as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
