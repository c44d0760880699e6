"""Self-attention as a `torch.nn.Module`."""

from .attention import Attention, KVCache
from .config import AttentionConfig

__all__ = ["Attention", "AttentionConfig", "KVCache"]
