"""Registers our attention with transformers. All that depends on its internals is here, and is checked first."""

import functools
import inspect
from typing import Any

import torch
import transformers
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, modeling_flash_attention_utils
from transformers.generation.continuous_batching import continuous_api, input_outputs
from transformers.integrations import flash_paged, hub_kernels

from .. import flash_attn_interface
from ..errors import BackendError, InputError
from . import transformers_attention

# transformers offers its fast decode path only to a name with "flash" and, after that, a 2 or a 3.
NAME = "pureflash2"
_NAMES = (NAME, f"paged|{NAME}")
# A model that lists this kernel needs no more of flash attention than sinks and a head size of the value's own.
_GENERAL_KERNEL = "kernels-community/vllm-flash-attn3"


@functools.cache
def register() -> None:
    # Continuous batching reaches the attention function in one of two ways, by release.
    passes_caches = _takes(
        modeling_flash_attention_utils, "_flash_attention_forward", "k_cache", "v_cache", "block_table"
    )
    has_paged_function = _takes(flash_paged, "_paged_decode_forward", "cache", "sliding_window", "flash_kwargs")
    if not (
        (passes_caches or has_paged_function)
        and _takes(hub_kernels, "load_and_register_attn_kernel", "attn_implementation")
        and _takes(PreTrainedModel, "_check_and_adjust_attn_implementation", "attn_implementation")
    ):
        raise BackendError(
            f"transformers {transformers.__version__} loads attention in a way that pureflash does not know; "
            "it is tested with 5.17 and 5.27"
        )
    _patch_loader()
    if not _takes(input_outputs, "synchronize_device", "device"):
        _patch_batching()
    AttentionInterface.register(NAME, transformers_attention.attention)
    AttentionMaskInterface.register(NAME, transformers_attention.mask)
    if not passes_caches:
        AttentionInterface.register(_NAMES[1], transformers_attention.paged_attention)


def _takes(owner: Any, function: str, *parameters: str) -> bool:
    return hasattr(owner, function) and set(parameters) <= set(inspect.signature(getattr(owner, function)).parameters)


def _patch_loader() -> None:
    """transformers takes any name with "flash" for a built-in or a Hub kernel. Other names pass through unchanged."""
    load, check = hub_kernels.load_and_register_attn_kernel, PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(load)
    def load_ours(attn_implementation: str, *args: Any, **kwargs: Any) -> Any:
        return flash_attn_interface if attn_implementation in _NAMES else load(attn_implementation, *args, **kwargs)

    @functools.wraps(check)
    def keep_ours(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if attn_implementation not in _NAMES:
            return check(model, attn_implementation, *args, **kwargs)
        # transformers would swap our name for the first on the model's list.
        listed = getattr(model, "_compatible_flash_implementations", None)
        if not (model._supports_flash_attn and (listed is None or _GENERAL_KERNEL in listed)):
            raise InputError(f'{type(model).__name__} cannot use plain flash attention; load it with "sdpa" or "eager"')
        return attn_implementation if attn_implementation in AttentionInterface() else NAME

    setattr(hub_kernels, "load_and_register_attn_kernel", load_ours)  # noqa: B010
    setattr(PreTrainedModel, "_check_and_adjust_attn_implementation", keep_ours)  # noqa: B010


def _patch_batching() -> None:
    """transformers 5.17 fills its buffers on one stream, and uses them on others that do not wait for it."""
    set_up = continuous_api.ContinuousBatchProcessor.__init__

    @functools.wraps(set_up)
    def set_up_and_wait(processor: Any, *args: Any, **kwargs: Any) -> None:
        set_up(processor, *args, **kwargs)
        if processor.model_device.type == "cuda":
            torch.cuda.synchronize(processor.model_device)

    setattr(continuous_api.ContinuousBatchProcessor, "__init__", set_up_and_wait)  # noqa: B010
