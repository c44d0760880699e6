"""Registers our attention with diffusers, which has no public way to add a backend."""

import functools
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from . import diffusers_attention

NAME = "pureflash"


@functools.cache
def register() -> None:
    _AttentionBackendRegistry.register(_member(AttentionBackendName))(diffusers_attention.attention)


def _member(names: Any) -> Any:
    """Our member of the closed enum through which diffusers passes every backend's name."""
    if NAME not in names._value2member_map_:  # another copy of this package may have added it
        member = str.__new__(names, NAME)
        member._name_, member._value_ = NAME.upper(), NAME
        setattr(names, member._name_, member)  # refused once the name is in the map
        names._member_map_[member._name_] = names._value2member_map_[NAME] = member
        names._member_names_.append(member._name_)
    return names(NAME)
