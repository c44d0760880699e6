"""Attention over a sequence that is sharded across the ranks of a process group. See docs/distributed.md."""

from .all_to_all import all_to_all_attention, gather
from .layouts import Layout, shard
from .ring import ring_attention

__all__ = ["Layout", "all_to_all_attention", "gather", "ring_attention", "shard"]
