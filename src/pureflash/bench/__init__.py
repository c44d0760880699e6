"""Races pureflash against the other attention kernels on this machine.

results = bench.run(contenders={"mine": my_attention})
print(bench.table(results))
"""

from .contenders import OURS
from .race import run
from .report import plot, table, write_json
from .results import Result
from .suites import SUITES

__all__ = ["OURS", "SUITES", "Result", "plot", "run", "table", "write_json"]
