"""Says why a module of the real flash-attn is not here."""

from importlib.abc import MetaPathFinder
from typing import Any

_ONLY_IN_THE_REAL_PACKAGE = tuple(
    f"flash_attn.{name}"
    for name in ("losses", "models", "modules", "utils", "ops.", "layers.", "flash_attn_triton", "flash_blocksparse")
)


class Explainer(MetaPathFinder):
    """The last finder, so it is asked only for modules that no other has."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        if fullname.startswith(_ONLY_IN_THE_REAL_PACKAGE):
            raise ModuleNotFoundError(
                f"{fullname} is not here: this flash_attn is pureflash's replacement, which has only attention, "
                "padding and rotary. Use PyTorch's own losses and norms, or install the real flash-attn.",
                name=fullname,
            )
