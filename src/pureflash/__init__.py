"""FlashAttention in pure Python."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from .dispatch import backend
from .errors import BackendError, FallbackWarning, InputError
from .explanation import explain
from .fa2 import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .integrations import register
from .kvcache import flash_attn_with_kvcache, fwd_kvcache
from .merge import merge_states
from .raw import bwd, fwd, varlen_bwd, varlen_fwd
from .sdpa import scaled_dot_product_attention

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "FallbackWarning",
    "InputError",
    "backend",
    "bwd",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fwd",
    "fwd_kvcache",
    "merge_states",
    "register",
    "scaled_dot_product_attention",
    "varlen_bwd",
    "varlen_fwd",
]

_ON_DEMAND = ("bert_padding", "distributed", "fa3", "flash_attn_interface", "nn", "rotary")

if TYPE_CHECKING:
    from . import bert_padding as bert_padding
    from . import distributed as distributed
    from . import fa3 as fa3
    from . import flash_attn_interface as flash_attn_interface
    from . import nn as nn
    from . import rotary as rotary
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f".{name}", __name__)
