"""What `pureflash doctor` and `pureflash check` do."""

from .accuracy import check
from .report import doctor

__all__ = ["check", "doctor"]
