"""Results as a table, as JSON Lines, and as a chart."""

import dataclasses
import json
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import torch
from tabulate import tabulate

from .. import __version__
from .contenders import OURS
from .results import Result

_COLUMNS = {
    "p50 ms": ("p50_ms", "{:.4f}"),
    "TFLOP/s": ("tflops", "{:.3g}"),
    "GB/s": ("gbps", "{:.0f}"),
    "tokens/s": ("tokens_per_s", "{:.0f}"),
    "peak MB": ("peak_mb", "{:.0f}"),
    "speed-up": ("speedup", "{:.2f}x"),
    "eager ms": ("eager_ms", "{:.4f}"),
    "eager speed-up": ("eager_speedup", "{:.2f}x"),
}


def table(results: Sequence[Result]) -> str:
    """One row a result, then the geometric means of our speed-ups."""
    columns = {title: c for title, c in _COLUMNS.items() if any(getattr(r, c[0]) is not None for r in results)}
    rows = [
        [
            r.workload,
            f"{r.contender} ({r.backend})" if r.backend else r.contender,
            *(
                "" if getattr(r, field) is None else style.format(getattr(r, field))
                for field, style in columns.values()
            ),
            textwrap.shorten(r.error, 70) if r.error else "ok" if r.ok else f"WRONG by {r.absmax or math.nan:.3g}",
        ]
        for r in results
    ]
    alignment = ("left", "left", *("right",) * len(columns), "left")
    body = tabulate(rows, ["workload", "contender", *columns, "ok"], disable_numparse=True, colalign=alignment)
    return "\n".join([f"{results[0].device}, torch {torch.__version__}", body, "", *_summary(results)])


def _summary(results: Sequence[Result]) -> list[str]:
    """Only rows that both sides ran, and ran right, are compared."""
    ours = {r.workload: r for r in results if r.contender == OURS and r.ok}
    ratios: dict[str, list[float]] = {}
    best: dict[str, float] = {}
    for r in results:
        mine = ours.get(r.workload)
        if r.contender != OURS and r.ok and r.p50_ms and mine and mine.p50_ms:
            ratio = r.p50_ms / mine.p50_ms
            ratios.setdefault(r.contender, []).append(ratio)
            best[r.workload] = min(best.get(r.workload, math.inf), ratio)
            if r.contender == r.baseline and r.eager_ms and mine.eager_ms:
                ratios.setdefault(f"{r.contender}, as eager calls", []).append(r.eager_ms / mine.eager_ms)
    if len(ratios) > 1:
        ratios["the best peer of each row"] = list(best.values())
    return [
        f"{OURS} is {geometric_mean(each):.2f}x {name} (geometric mean of {len(each)}; least {min(each):.2f}x)"
        for name, each in ratios.items()
    ]


def write_json(results: Sequence[Result], path: str | Path) -> None:
    versions = {"pureflash": __version__, "torch": torch.__version__}
    records = (dataclasses.asdict(result) | versions for result in results)
    # JSON has no NaN, which is the `absmax` of a result that holds one.
    valid = (
        {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in r.items()} for r in records
    )
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in valid), encoding="utf-8")


def plot(results: Sequence[Result], path: str | Path) -> None:
    """A bar for each right result. Needs matplotlib."""
    import matplotlib
    from matplotlib.figure import Figure

    shown = [r for r in results if r.ok]
    workloads = list(dict.fromkeys(r.workload for r in results))
    names = list(dict.fromkeys(r.contender for r in shown))
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(max(8, len(workloads) * 0.5), 4.5), layout="constrained")
        axes, width, bars = figure.subplots(), 0.8 / max(len(names), 1), []
        for number, name in enumerate(names):
            mine = [r for r in shown if r.contender == name]
            places = [workloads.index(r.workload) + (number + 0.5) * width - 0.4 for r in mine]
            bars.append(axes.bar(places, [r.tflops or r.gbps or r.tokens_per_s or 0 for r in mine], width))
        axes.set_xticks(range(len(workloads)), workloads, rotation=30, ha="right")
        unit = "TFLOP/s" if any(r.tflops for r in shown) else "GB/s" if any(r.gbps for r in shown) else "tokens/s"
        axes.set(ylabel=unit, title=results[0].device)
        figure.legend(handles=bars, labels=names, loc="outside right upper")
        figure.savefig(path, dpi=130)
