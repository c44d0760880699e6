"""The attention and mask functions that transformers calls. Its tensors are (batch, heads, length, head size).

transformers' own flash function keeps the loaded kernel in one unlocked slot for the whole process, so two models in
two threads can get each other's. These functions never use that slot.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.integrations import flash_paged

from .. import bert_padding, fa2, kvcache
from ..replay import repeated

T = TypeVar("T")


def mask(**arguments: Any) -> Tensor | None:
    """The padding mask (batch, keys); or a whole mask (batch, 1, queries, keys) if the model overlays its own rule."""
    if arguments.get("use_vmap"):
        return masking_utils.sdpa_mask(
            **arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        )
    return masking_utils.flash_attention_mask(**arguments)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **batch: Any,
) -> tuple[Tensor, None]:
    scores = scaling, bool(module.is_causal if is_causal is None else is_causal), sliding_window, softcap, s_aux
    if batch.get("block_table") is not None:
        return _decode(*_operands(query, key, value), batch, _options(*scores)), None
    deterministic = batch.get("deterministic") or torch.are_deterministic_algorithms_enabled()
    cu_q, cu_k, positions = batch.get("cu_seq_lens_q"), batch.get("cu_seq_lens_k"), batch.get("position_ids")
    may_be_packed = attention_mask is None and (cu_q is None or cu_k is None)
    if may_be_packed and positions is not None and 1 < query.shape[2] == key.shape[2] == positions.shape[-1]:
        cu_q = cu_k = _packed_offsets(positions, query.shape[0]) if positions.dim() == 2 else None
    return _attend(query, key, value, attention_mask, cu_q, cu_k, dropout, deterministic, *scores), None


@repeated(differentiable=True)
def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, cu_q: Any, cu_k: Any, *rest: Any) -> Tensor:
    """`rest` is the dropout rate, whether to be deterministic, and the arguments of `_options`."""
    (q, k, v), options = _operands(query, key, value), _options(*rest[2:])
    options["dropout_p"], options["deterministic"] = rest[:2]
    if mask is not None:
        return _masked(q, k, v, mask, options)
    if cu_q is None or cu_k is None:
        return fa2.flash_attn_func(q, k, v, **options)
    rows = (x.flatten(0, 1) for x in (q, k, v))
    return _varlen(*rows, cu_q=cu_q, cu_k=cu_k, options=options).unflatten(0, q.shape[:2])


def _operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # Norms and rotary that are kept in float32 leave q and k wider than v.
    return (q, k, v) if q.dtype == k.dtype == v.dtype else (q.to(v.dtype), k.to(v.dtype), v)


def paged_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    cache: Any,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    block_table: Tensor | None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **batch: Any,
) -> tuple[Tensor, None]:
    """Continuous batching in transformers 5.17, whose own function loses the softcap and some models' window."""
    window = cache.sliding_windows[module.layer_idx]  # 1 for a layer that does not slide
    options = _options(batch.get("scaling"), True, window if window > 1 else None, softcap, s_aux)
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["sliding_attention" if window > 1 else "full_attention"]
    dim_v = v.shape[-1]
    v = torch.nn.functional.pad(v, (0, k.shape[-1] - dim_v)) if dim_v < k.shape[-1] else v  # as the cache holds it
    if block_table is None:
        k, v = cache.update(k, v, module.layer_idx, batch["read_index"], batch["write_index"])
        out = _varlen(q[0].transpose(0, 1), k, v, cu_q=cu_seq_lens_q, cu_k=cu_seq_lens_k, options=options)
    else:
        where = cache, cu_seq_lens_k, options["window_size"], kvcache.flash_attn_with_kvcache, block_table
        out = flash_paged._paged_decode_forward(module, q, k, v, *where, softcap=options["softcap"], s_aux=s_aux)
    return out[..., :dim_v], None


def _options(
    scale: float | None, causal: bool, window: int | tuple[int, int] | None, softcap: float | None, sinks: Tensor | None
) -> dict[str, Any]:
    sides = (-1, -1) if window is None else window if isinstance(window, tuple) else (window - 1, window - 1)
    return {"softmax_scale": scale, "causal": causal, "window_size": sides, "softcap": softcap or 0.0, "s_aux": sinks}


def _varlen(*qkv: Tensor, cu_q: Tensor, cu_k: Tensor, options: dict[str, Any]) -> Tensor:
    q, k, v = qkv
    return fa2.flash_attn_varlen_func(q, k, v, cu_q.int(), cu_k.int(), len(q), len(k), **options)


@torch.compiler.disable  # it would copy caches that overlap, to keep its graph free of mutation
def _decode(q: Tensor, k: Tensor, v: Tensor, batch: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """One new token a request, all in one row. Padding requests are empty, which gives them length -1."""
    requests, k_cache, v_cache = q.shape[0] * q.shape[1], batch["k_cache"], batch["v_cache"]
    lengths = batch["cu_seq_lens_k"][: requests + 1].diff() - 1
    new_q, new_k, new_v = (x.reshape(requests, 1, *x.shape[2:]) for x in (q, k, v))
    where = {"cache_seqlens": lengths, "block_table": batch["block_table"]}
    out = kvcache.flash_attn_with_kvcache(new_q, k_cache, v_cache, new_k, new_v, **where, **options)
    return out.view(*q.shape[:3], -1)


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    if mask.dim() == 4:  # it is the whole rule
        whole: dict[str, Any] = {"causal": False, "window_size": (-1, -1), "attn_mask": mask[..., : k.shape[1]]}
        return fa2.flash_attn_func(q, k, v, **options | whole)
    k, v = k[:, : mask.shape[1]], v[:, : mask.shape[1]]  # the rest of a static cache is not written yet
    batch, len_q = q.shape[:2]
    # Removing the padding waits for the device and moves keys relative to a two-sided window.
    if len_q == 1 or torch.compiler.is_compiling() or (options["window_size"] != (-1, -1) and not options["causal"]):
        return fa2.flash_attn_func(q, k, v, attn_mask=mask[:, None, None].bool(), **options)
    # Causal queries are the last keys. Others may be another sequence's, so they all count.
    rows, cu_q, keys, cu_k = _unpadded(mask, len_q, options["causal"])
    packed = (x.flatten(0, 1).index_select(0, kept) for x, kept in ((q, rows), (k, keys), (v, keys)))
    return bert_padding.pad_input(_varlen(*packed, cu_q=cu_q, cu_k=cu_k, options=options), rows, batch, len_q)


def _once_a_tensor(function: Callable[..., T]) -> Callable[..., T]:
    """All layers ask the same of one tensor, and each answer waits for the device."""
    answers: dict[int, tuple[Any, T]] = {}  # by the id of a living tensor: its latest question, and the answer

    def remembering(x: Tensor, *rest: Any) -> T:
        if x.is_inference() or torch.is_inference_mode_enabled():  # no version tells of changes
            return function(x, *rest)
        known, question = answers.get(id(x)), (x._version, rest)
        if known is None:
            weakref.finalize(x, answers.pop, id(x), None)
        if known is None or known[0] != question:
            known = answers[id(x)] = question, function(x, *rest)
        return known[1]

    untraced = torch.compiler.disable(remembering)  # which an eager call need not pay for
    return lambda *arguments: (untraced if torch.compiler.is_compiling() else remembering)(*arguments)


@_once_a_tensor
def _unpadded(mask: Tensor, len_q: int, causal: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The indices and offsets of the real queries, then of the real keys."""
    queries = mask[:, -len_q:] if causal else mask.new_ones(len(mask), len_q)
    return *bert_padding.unpad_input(queries, queries)[1:3], *bert_padding.unpad_input(mask, mask)[1:3]


@_once_a_tensor
def _packed_offsets(positions: Tensor, batch: int) -> Tensor | None:
    """cu_seqlens, if some row's positions start again."""
    starts = (positions == positions.amin(1, keepdim=True)).expand(batch, -1).clone()
    starts[:, 0] = True
    offsets = starts.flatten().nonzero()[:, 0].int()
    return None if len(offsets) == batch else torch.nn.functional.pad(offsets, (0, 1), value=starts.numel())
