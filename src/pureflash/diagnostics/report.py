"""Prints the doctor's findings."""

from collections.abc import Iterable

import torch
from tabulate import tabulate

from . import machine, ways
from .findings import Finding


def doctor(device: torch.device) -> bool:
    """Whether it found no problem. Each section is printed when it is ready, since the later ones take seconds."""
    sections: dict[str, Iterable[Finding]] = {
        "Versions": machine.versions(),
        "Device": machine.hardware(device),
        "Backends for typical calls (bfloat16, head size 128)": machine.typical_calls(device),
        "Ways in": ways.ways_in(),
    }
    problems: list[Finding] = []
    for title, section in sections.items():
        rows = []
        for finding in section:
            if finding.fix:
                problems.append(finding)
            rows.append((finding.subject, f"PROBLEM {len(problems)}" if finding.fix else finding.state))
        print(f"{title}\n{tabulate(rows, tablefmt='plain', disable_numparse=True)}\n", flush=True)
    for number, problem in enumerate(problems, 1):
        print(f"Problem {number}, {problem.subject}: {problem.state}\n  Fix: {problem.fix}")
    if not problems:
        print("No problem found.")
    return not problems
