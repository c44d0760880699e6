"""The settings of an `Attention` module, and their checks."""

import contextlib
import dataclasses
import difflib
import math
import os
from typing import Any

from ..errors import InputError
from ..problem import MAX_HEAD_DIM, MAX_ROWS


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """docs/pytorch.md has the meaning of every field."""

    embed_dim: int
    num_heads: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softmax_scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    qkv_bias: bool = False
    out_bias: bool = False
    rotary_dim: int = 0
    rotary_base: float = 10000.0
    rotary_interleaved: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _typed(field.name, value, field.type))
        for name in ("embed_dim", "num_heads", "num_kv_heads", "head_dim", "rotary_base"):
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "above 0")
        if self.head_dim is None:
            rule = f"a multiple of num_heads, {self.num_heads}, unless head_dim is given"
            self._require("embed_dim", self.embed_dim % self.num_heads == 0, rule)
        if self.head_size > MAX_HEAD_DIM:
            raise InputError(f"head_dim comes to {self.head_size}; the limit is {MAX_HEAD_DIM}")
        self._require("num_kv_heads", self.num_heads % self.key_heads == 0, f"a divisor of num_heads, {self.num_heads}")
        fits = 0 <= self.rotary_dim <= self.head_size and self.rotary_dim % 2 == 0
        self._require("rotary_dim", fits, f"even, from 0 to the head size, {self.head_size}")
        self._require("window_size", -1 <= min(self.window_size) <= max(self.window_size) < MAX_ROWS, "-1 to 2**29 - 1")
        self._require("softcap", self.softcap >= 0, "positive, or 0 for none")
        self._require("dropout_p", 0 <= self.dropout_p < 1, "at least 0 and below 1")
        self._require("dropout_p", not (self.dropout_p and self.softcap), "0 with a softcap")
        for name in ("rotary_base", "rotary_interleaved"):
            unset = getattr(self, name) == getattr(AttentionConfig, name)
            self._require("rotary_dim", unset or self.rotary_dim > 0, f"above 0 for {name} to have an effect")

    @property
    def key_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.embed_dim // self.num_heads

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "AttentionConfig":
        """Reads a file of `field: value` lines. It needs PyYAML."""
        from .yaml_file import read_mapping

        try:
            settings, fields = read_mapping(path), {field.name: field for field in dataclasses.fields(cls)}
            for key in settings:
                if key not in fields:
                    near = difflib.get_close_matches(str(key).lower(), fields, 1)
                    hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(fields)}"
                    raise InputError(f"the key {key!r} is unknown; {hint}")
            for name, field in fields.items():
                if field.default is dataclasses.MISSING and name not in settings:
                    raise InputError(f"the key {name} is missing")
            return cls(**settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{name} is {getattr(self, name)!r}; it must be {rule}")


def _typed(name: str, value: Any, annotation: Any) -> Any:
    """The value in its field's type."""
    if annotation is bool:
        rule, fits = "true or false", isinstance(value, bool)
    elif annotation in (int, int | None):
        rule, fits = "a whole number", type(value) is int
    elif annotation in (float, float | None):
        if not isinstance(value, bool):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                value = float(value)  # to PyYAML, 1e6 is text
        rule, fits = "a finite number", isinstance(value, float) and math.isfinite(value)
    else:
        rule = "two whole numbers, [left, right], with -1 for no limit"
        fits = isinstance(value, (list, tuple)) and [type(side) for side in value] == [int, int]
        value = tuple(value) if fits else value
    if not fits:
        raise InputError(f"{name} is {'the text ' * isinstance(value, str)}{value!r}; it must be {rule}")
    return value
