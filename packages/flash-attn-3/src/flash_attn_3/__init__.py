"""pureflash under FlashAttention-3's import name. This package replaces the real flash-attn-3."""

__version__ = "3.0.0+pureflash"
