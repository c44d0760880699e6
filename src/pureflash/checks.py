"""Every check of a call's arguments that needs no tensor's contents, and their normal form: a `Problem`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .blame import in_words, is_dense
from .dispatch import forced
from .errors import InputError
from .ops import is_eager
from .problem import FP8, MAX_HEAD_DIM, MAX_ROWS, Problem

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
RANKS = tuple(range(65))  # all that torch has
INDICES = (torch.int32, torch.int64)
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of q, k and v
_NO_DESCALES = None, None, None


class Packing(NamedTuple):
    """Where packed sequences lie."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor | None  # None on a cache
    seqused_k: Tensor | None = None
    leftpad_k: Tensor | None = None
    block_table: Tensor | None = None
    maxima: tuple[Any, Any] = 0, 0  # max_seqlen_q and max_seqlen_k


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool = False,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    cached: bool = False,
    chunk: int = 0,
    descales: Descales | None = None,
    anchored: bool = False,
) -> Problem:
    """Checks a call. With dropout, the caller adds the `rng_state`.

    With `cached`, k and v are a KV cache. An interface that takes FP8 passes `descales`, even if each is None.
    """
    if torch._C._is_any_autocast_enabled() and not cached:
        q, k, v = autocast(q), autocast(k), autocast(v)
    _operands(q, k, v, packing, cached, descales is not None)
    left, right = _window(window_size)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else number("softmax_scale", softmax_scale)
    softcap, dropout_p = number("softcap", softcap), number("dropout_p", dropout_p)
    if softcap < 0:
        raise InputError(f"softcap is {softcap}; pass a positive cap, or 0.0 for none")
    if not 0 <= dropout_p < 1:
        raise InputError(f"dropout_p is {dropout_p}; it must be at least 0 and below 1")
    if dropout_p > 0 and softcap > 0:
        raise InputError(f"dropout_p is {dropout_p} and softcap is {softcap}; as in FlashAttention, pass only one")
    if anchored and q.dtype != torch.bfloat16:
        raise InputError(f"q is {q.dtype}; fast_softmax is for bfloat16, whose range its weights need")
    if anchored and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise InputError("fast_softmax is for inference, and q, k or v requires grad; call it under torch.no_grad()")

    cu_q, cu_k, seqused, leftpad, table = (None,) * 5 if packing is None else _indices(packing, q, cached)
    batch = q.shape[0] if packing is None else packing.cu_seqlens_q.shape[0] - 1
    maxima = (0, 0) if packing is None else (_hint(packing.maxima[0]), _hint(packing.maxima[1]))
    return Problem(
        q,
        k,
        v,
        None if s_aux is None else sinks(s_aux, q),
        None if attn_mask is None else _mask(attn_mask, q, k, batch, maxima),
        None if alibi_slopes is None else _slopes(alibi_slopes, q, batch),
        None,
        cu_q,
        cu_k,
        seqused,
        leftpad,
        table,
        *(_NO_DESCALES if descales is None else _descales(descales, q, k, batch)),
        scale,
        left,
        0 if causal else right,
        min(count("attention_chunk", chunk), MAX_ROWS) if chunk else 0,
        softcap,
        dropout_p,
        maxima[0],
        maxima[1],
        bool(deterministic),
        bool(anchored),
        forced.backend,
    )


def dense(name: str, x: Any, ranks: tuple[int, ...], axes: str) -> None:
    if not is_dense(x):
        raise InputError(f"{name} must be a dense tensor {axes}, not {in_words(x)}")
    if x.dim() not in ranks:
        raise InputError(f"{name} has shape {tuple(x.shape)}; it must be {axes}")


def tensor(name: str, x: Any, dtypes: tuple[torch.dtype, ...], device: torch.device, like: str = "") -> None:
    """`like` is the argument that decides the type."""
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in dtypes:
        reason = like and f", to go with {like}"
        raise InputError(f"{name} is {x.dtype}; it must be {' or '.join(map(str, dtypes))}{reason}")
    if x.device != device:
        raise InputError(f"{name} is on {x.device}; it must be on {device}, with the other tensors")


def shaped(name: str, x: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    tensor(name, x, (dtype,), device)
    if x.shape != shape:
        raise InputError(f"{name} has shape {tuple(x.shape)}; it must be {tuple(shape)}")


def count(name: str, value: Any) -> int:
    try:
        if (whole := value if type(value) is int else _whole(value)) >= 0:
            return whole
    except (TypeError, AttributeError):
        pass
    raise InputError(f"{name} is {value!r}; it must be an integer on the host, 0 or more")


def length(name: str, value: Any) -> int:
    """A count of rows that memory is allocated for. It may be a tensor, which the host then waits for."""
    is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta
    if (whole := count(name, value.item() if is_number else value)) > MAX_ROWS:
        raise InputError(f"{name} is {whole}; the limit is {MAX_ROWS}")
    return whole


def unstacked(name: str, x: Any, rank: int, parts: int) -> tuple[Tensor, ...]:
    """The parts of a `qkv` or `kv` argument."""
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dim() != rank or x.shape[-3] != parts:
        rows = "batch, length" if rank == 5 else "total rows"
        raise InputError(f"{name} has shape {tuple(x.shape)}; it must be ({rows}, {parts}, heads, head size)")
    return x.unbind(-3)


def heads_of_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[int, int, int]:
    """Those of q, k and v, in (B, S, 3, H, D), or (B, S, H + 2 Hk, D) with `num_heads_q`."""
    if qkv.dim() != 4:
        return (unstacked("qkv", qkv, 5, 3)[0].shape[2],) * 3
    if not isinstance(num_heads_q, int) or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise InputError(
            f"qkv has {qkv.shape[2]} heads and num_heads_q is {num_heads_q!r}; "
            "it must count the query heads, and leave as many heads for k as for v"
        )
    key_heads = (qkv.shape[2] - num_heads_q) // 2
    return int(num_heads_q), key_heads, key_heads


def sinks(s_aux: Tensor, q: Tensor) -> Tensor:
    tensor("s_aux", s_aux, FLOATS, q.device)
    if s_aux.shape != (q.shape[-2],):
        raise InputError(f"s_aux has shape {tuple(s_aux.shape)}; it must be ({q.shape[-2]},), one logit a query head")
    return s_aux.to(torch.float64 if q.dtype == torch.float64 else torch.float32).contiguous()


def _operands(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, cached: bool, takes_fp8: bool) -> None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise InputError(f"q, k and v must be tensors, not {type(q).__name__}, {type(k).__name__}, {type(v).__name__}")
    device = q.device
    dtype = q.dtype
    if dtype not in FLOATS or k.dtype != dtype or v.dtype != dtype or k.device != device or v.device != device:
        tensor("q", q, (*FLOATS, FP8) if takes_fp8 else FLOATS, device)
        tensor("k", k, (dtype, FP8) if takes_fp8 and dtype != FP8 else (dtype,), device, "q")
        tensor("v", v, (k.dtype,), device, "k")
        if k.dim() and v.dim() and (k.shape[-1] % 16 or v.shape[-1] % 16):
            raise InputError(f"k and v have head sizes {k.shape[-1]} and {v.shape[-1]}; FP8 needs multiples of 16")

    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    q_axes = k_axes = ("batch", "length", "heads", "head size") if packing is None else ("rows", "heads", "head size")
    if packing is not None and packing.block_table is not None:
        k_axes = ("pages", "page size", "heads", "head size")
    elif cached:
        k_axes = ("batch", "length", "heads", "head size")
    if len(q_shape) != len(q_axes):
        reason = "" if packing is None else ", to go with cu_seqlens_q"
        raise InputError(f"q has shape {tuple(q_shape)}; it must be ({', '.join(q_axes)}){reason}")
    if len(k_shape) != len(k_axes):
        reason = ", to go with block_table" * (k_axes[0] == "pages")
        raise InputError(f"k has shape {tuple(k_shape)}; it must be ({', '.join(k_axes)}){reason}")
    if v_shape != k_shape and v_shape[:-1] != k_shape[:-1]:
        raise InputError(f"v has shape {tuple(v_shape)}; but for the head size it must be k's, {tuple(k_shape)}")
    if packing is None and not cached and q_shape[0] != k_shape[0]:
        raise InputError(f"k has batch size {k_shape[0]}; it must be q's, {q_shape[0]}")
    heads, key_heads, dim = q_shape[-2], k_shape[-2], q_shape[-1]
    if key_heads == 0 or heads % key_heads != 0:
        raise InputError(
            f"q has {heads} heads, which must be a multiple of the {key_heads} heads of k and v "
            "(heads are the last axis but one, unlike in scaled_dot_product_attention)"
        )
    if k_shape[-1] != dim:
        raise InputError(f"k has head size {k_shape[-1]}; it must be q's, {dim}")
    if not (0 < dim <= MAX_HEAD_DIM and 0 < v_shape[-1] <= MAX_HEAD_DIM):
        raise InputError(f"the head sizes are {dim} (q, k) and {v_shape[-1]} (v); each must be 1 to {MAX_HEAD_DIM}")
    if q_shape[-3] > MAX_ROWS or k_shape[-3] > MAX_ROWS:
        raise InputError(f"q has {q_shape[-3]} rows and k has {k_shape[-3]}; the limit is {MAX_ROWS}")


def autocast(x: Tensor) -> Tensor:
    if isinstance(x, Tensor) and x.dtype in FLOATS[:3] and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def number(name: str, value: Any) -> float:
    if not isinstance(value, float):
        if isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu):
            raise InputError(f"{name} must be a number; a tensor here would lose its gradient or stall the GPU")
        try:
            value = float(value)
        except (TypeError, ValueError):
            raise InputError(f"{name} is {value!r}; it must be a number") from None
    if not -math.inf < value < math.inf:
        raise InputError(f"{name} is {value}; it must be finite")
    return value


def _window(window_size: Any) -> tuple[int, int]:
    try:
        left, right = window_size
        if not (isinstance(left, int) and isinstance(right, int)):
            left, right = _whole(left), _whole(right)
    except (TypeError, ValueError, AttributeError):
        raise InputError(
            f"window_size is {window_size!r}; it must be two integers on the host, (left, right), with -1 for no limit"
        ) from None
    return (left if 0 <= left < MAX_ROWS else -1), (right if 0 <= right < MAX_ROWS else -1)


def _whole(side: Any) -> Any:
    if isinstance(side, Tensor) and not side.is_cpu:
        raise TypeError
    return side if isinstance(side, torch.SymInt) else side.__index__()


def _hint(length: Any) -> Any:
    """Reading a tensor might stall the GPU."""
    return length if isinstance(length, (int, torch.SymInt)) and type(length) is not bool else 0


def _indices(packing: Packing, q: Tensor, cached: bool) -> tuple[Any, Any, Any, Any, Any]:
    cu_q, cu_k, seqused, leftpad, table, _ = packing
    tensor("cu_seqlens_q", cu_q, (torch.int32,), q.device)
    if cu_q.dim() != 1 or cu_q.shape[0] == 0:
        raise InputError(f"cu_seqlens_q has shape {tuple(cu_q.shape)}; it must be (batch + 1,), offsets from 0")
    batch = cu_q.shape[0] - 1
    cu_k = None if cached else offsets("cu_seqlens_k", cu_k, batch, q)
    seqused, leftpad = per_sequence("seqused_k", seqused, batch, q), per_sequence("leftpad_k", leftpad, batch, q)
    return cu_q.contiguous(), cu_k, seqused, leftpad, page_table("block_table", table, batch, q)


def offsets(name: str, x: Any, batch: int, q: Tensor) -> Tensor:
    shaped(name, x, (batch + 1,), torch.int32, q.device)
    return x.contiguous()


def per_sequence(name: str, x: Tensor | None, batch: int, q: Tensor) -> Tensor | None:
    if x is None:
        return None
    shaped(name, x, (batch,), torch.int32, q.device)
    return x.contiguous()


def within(name: str, x: Tensor, most: Tensor | int, meaning: str) -> None:
    """That each of `x` is 0 to `most`, where the host can see that without waiting for a device."""
    if x.is_cpu and is_eager(x) and (outside := ((x < 0) | (x > most)).nonzero()).numel():
        raise InputError(f"{name}[{int(outside[0])}] is {int(x[outside[0]])}; it must be {meaning}")


def page_table(name: str, table: Tensor | None, batch: int | None, q: Tensor) -> Tensor | None:
    """With `batch` None it may have any number of rows."""
    if table is not None:
        tensor(name, table, (torch.int32,), q.device)
        if table.dim() != 2 or (batch is not None and table.shape[0] != batch):
            rows = "rows" if batch is None else batch
            raise InputError(f"{name} has shape {tuple(table.shape)}; it must be ({rows}, pages a sequence)")
    return table


def _descales(descales: Descales, q: Tensor, k: Tensor, batch: int) -> Descales:
    of_q, of_k, of_v = descales
    if of_q is None and of_k is None and of_v is None:
        return descales
    shape = batch, k.shape[-2]
    return _descale("q", of_q, q, shape), _descale("k", of_k, k, shape), _descale("v", of_v, k, shape)


def _descale(name: str, descale: Tensor | None, x: Tensor, shape: tuple[int, int]) -> Tensor | None:
    if descale is None:
        return None
    if x.dtype != FP8:
        raise InputError(f"{name}_descale is given, but {name} is {x.dtype}; only {FP8} tensors have a descale")
    tensor(f"{name}_descale", descale, (torch.float32,), x.device)
    if not _broadcasts(descale, shape, 2):
        raise InputError(
            f"{name}_descale has shape {tuple(descale.shape)}; it must broadcast to {shape}, (batch, key heads)"
        )
    return descale.detach().expand(shape) if shape[0] else None  # rows outside every sequence read the first one's


def _broadcasts(x: Tensor, leading: tuple[int, ...], rank: int) -> bool:
    sizes = (*(1,) * (rank - x.dim()), *x.shape)
    return x.dim() <= rank and all(sizes[axis] == 1 or sizes[axis] == size for axis, size in enumerate(leading))


def _slopes(slopes: Tensor, q: Tensor, batch: int) -> Tensor:
    tensor("alibi_slopes", slopes, (torch.float32,), q.device)
    heads = q.shape[-2]
    if slopes.shape != ((heads,) if slopes.dim() == 1 else (batch, heads)):
        raise InputError(f"alibi_slopes has shape {tuple(slopes.shape)}; it must be ({heads},) or ({batch}, {heads})")
    return slopes.detach().expand(batch, heads)


def _mask(mask: Tensor, q: Tensor, k: Tensor, batch: int, maxima: tuple[int, int]) -> Tensor:
    tensor("attn_mask", mask, (torch.bool, *FLOATS), q.device)
    # The lengths of packed sequences are on the device.
    full = (batch, q.shape[-2], q.shape[1], k.shape[1]) if q.dim() == 4 else (batch, q.shape[-2])
    if not _broadcasts(mask, full, 4):
        wanted = full if q.dim() == 4 else f"({batch}, {q.shape[-2]}, max_seqlen_q, max_seqlen_k)"
        raise InputError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to {wanted}")
    whole = mask.view((*(1,) * (4 - mask.dim()), *mask.shape))
    no_rows, no_keys = whole.shape[2] == 0, whole.shape[3] == 0
    if q.dim() == 4 or not (no_rows or no_keys):
        return whole
    if (no_rows and maxima[0]) or (no_keys and maxima[1]):
        raise InputError(f"attn_mask has shape {tuple(mask.shape)}; it must cover the longest sequence")
    return torch.nn.functional.pad(whole, (0, int(no_keys), 0, int(no_rows)))  # the backends need a cell to clamp to
