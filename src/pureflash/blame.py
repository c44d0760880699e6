"""Once a public function has failed, finds the argument to blame, under that function's own name for it.

What Python or torch refuses anyway is only put into words here, so that good calls do not pay for such checks.
"""

import functools
import inspect
import operator
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .errors import InputError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SYMPTOMS = AttributeError, IndexError, NotImplementedError, OverflowError, RuntimeError, TypeError, ValueError
# What other interfaces call the arguments that the checks name.
_ALIASES = {
    "q": ("query", "qkv", "x"),
    "x": ("qkv",),
    "k": ("key", "kv", "qkv"),
    "v": ("value", "kv", "qkv"),
    "k_cache": ("kcache", "cache"),
    "v_cache": ("vcache", "cache"),
    "causal": ("is_causal",),
    "dropout_p": ("p_dropout",),
    "softmax_scale": ("scale",),
    "window_size": ("window_size_left, window_size_right",),
    "rotary_interleaved": ("is_rotary_interleaved",),
    "cu_seqlens_q": ("cu_seqlens",),
    "cu_seqlens_k": ("cu_seqlens",),
    "max_seqlen_q": ("max_seqlen",),
    "max_seqlen_k": ("max_seqlen",),
    "cache_seqlens": ("seqlens_k",),
    "cache_leftpad": ("leftpad_k",),
    "block_table": ("page_table",),
    "seqlen_offsets": ("seqlen_offset",),
}
_WRITTEN = {"out", "dq", "dk", "dv", "k_cache", "v_cache", "kcache", "vcache", "x", "qkv", "kv"}


def is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested


_KINDS: dict[Any, tuple[str, Callable[[Any], Any]]] = {
    Tensor: ("a dense tensor", is_dense),
    bool: ("True or False", lambda x: bool(x) in (True, False)),
    int: ("an integer of 64 bits", lambda x: abs(operator.index(x)) < 2**63),
    float: ("a number", lambda x: not isinstance(x, str) and float(x) is not None),
    type(None): ("None", lambda x: x is None),
    torch.dtype: ("a torch.dtype", lambda x: isinstance(x, torch.dtype)),
    torch.Generator: ("a torch.Generator", lambda x: isinstance(x, torch.Generator)),
}


def blame(
    error: Exception, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> None:
    """Rewords an `InputError`. For another error, raises one if an argument is not of the kind that it must be."""
    parameters = inspect.signature(function).parameters
    if isinstance(error, InputError):
        reword(error, {name: _own_name(name, parameters) for name in _ALIASES if name not in parameters})
    elif type(error) in _SYMPTOMS:
        positional = (name for name, x in parameters.items() if x.kind == x.POSITIONAL_OR_KEYWORD)
        for name, value in (*zip(positional, arguments, strict=False), *keywords.items()):
            if name in parameters and (wanted := _wanted(parameters[name], value, str(error))):
                raise InputError(f"{name} is {in_words(value)}; it must be {wanted}") from error


def reword(error: InputError, names: Mapping[str, str]) -> None:
    """A word in quotes is a value that the caller gave."""
    error.args = (re.sub(r"(?<!')\b\w+", lambda word: names.get(word[0], word[0]), str(error)),)


def blaming(function: _Function) -> _Function:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if not torch.compiler.is_dynamo_compiling():
                blame(error, function, arguments, keywords)
            raise

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # torch.compile keeps a cache for each code
    return typing.cast(_Function, functools.wraps(function)(call))


def in_words(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"{value!r:.40}"
    if not is_dense(value):
        return "a nested tensor" if value.is_nested else f"a {value.layout} tensor"
    return f"a {value.dtype} tensor {tuple(value.shape)} on {value.device}"


def _own_name(name: str, parameters: Mapping[str, Any]) -> str:
    for alias in _ALIASES[name]:
        if alias.partition(",")[0] in parameters:
            return f"{name} in {alias}" if alias.endswith("kv") else f"({alias})" if "," in alias else alias
    return name


def _wanted(parameter: inspect.Parameter, value: Any, symptom: str) -> str | None:
    """What the value should have been, or None if it is not to blame."""
    if is_dense(value) and (parameter.name in _WRITTEN or "Setting requires_grad" in symptom):
        if "inference tensor outside" in symptom and value.is_inference():
            return "made outside torch.inference_mode(), as this call is"
        if "single memory location" in symptom and 0 in value.stride():
            return "a tensor with memory for each element, not an expanded one, since it is written"
    kinds = [_KINDS.get(kind) for kind in typing.get_args(parameter.annotation) or [parameter.annotation]]
    refused = [kind[0] for kind in kinds if kind and not _passes(kind[1], value)]
    return " or ".join(refused) if len(refused) == len(kinds) else None


def _passes(test: Callable[[Any], Any], value: Any) -> bool:
    try:
        return bool(test(value))
    except _SYMPTOMS:
        return False
