"""The `pureflash` command."""

import argparse
import importlib.util
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from . import __version__, bench, diagnostics
from .backends import NAMES
from .bench.race import usable_device
from .diagnostics.hub_kernels import REPLACED
from .errors import BackendError, InputError
from .integrations import hub


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pureflash", description="FlashAttention in pure Python.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    race = commands.add_parser("bench", help="race pureflash against the attention kernels on this machine")
    race.add_argument("--suite", choices=bench.SUITES, default="hub", help="default: hub, Hugging Face's attention job")
    race.add_argument("--quick", action="store_true", help="fewer repeats, and on a CPU smaller workloads")
    race.add_argument("--only", metavar="TEXT", default="", help="only the workloads whose names contain TEXT")
    race.add_argument("--profile", action="store_true", help="print torch profiler tables")
    race.add_argument("--json", type=_writable, nargs="?", const="attention.jsonl", metavar="FILE", help="JSON Lines")
    race.add_argument("--plot", type=_chart, nargs="?", const="attention.png", metavar="FILE", help="a bar chart")
    doctor = commands.add_parser("doctor", help="show what serves calls here, which ways in are on, and what to fix")
    check = commands.add_parser("check", help="test the accuracy of each backend on this machine against float64")
    check.add_argument("--backend", choices=NAMES, help="default: each one that runs on the device")
    for command in (race, doctor, check):
        command.add_argument("--device", help="default: the GPU if there is one, else cpu")
    build = commands.add_parser("build-hub", help="write pureflash as a repository for Hugging Face's kernels library")
    build.add_argument("folder", type=Path, metavar="DIR", help="new, empty, or written by this command before")
    arguments = parser.parse_args(argv)
    try:
        return {"bench": _bench, "doctor": _doctor, "check": _check, "build-hub": _build_hub}[arguments.command](
            arguments
        )
    except (InputError, BackendError, OSError) as error:
        print(f"pureflash: {error}", file=sys.stderr)
        return 2


def _bench(arguments: argparse.Namespace) -> int:
    results = bench.run(
        arguments.suite, device=arguments.device, quick=arguments.quick, only=arguments.only, profile=arguments.profile
    )
    print(bench.table(results))
    if arguments.json:
        bench.write_json(results, arguments.json)
    if arguments.plot:
        bench.plot(results, arguments.plot)
    return 0 if all(result.ok for result in results if result.contender == bench.OURS) else 1


def _doctor(arguments: argparse.Namespace) -> int:
    return 0 if diagnostics.doctor(usable_device(arguments.device)) else 1


def _check(arguments: argparse.Namespace) -> int:
    return (
        0
        if diagnostics.check(usable_device(arguments.device), [arguments.backend] if arguments.backend else NAMES)
        else 1
    )


def _build_hub(arguments: argparse.Namespace) -> int:
    hub.build(arguments.folder)
    folder = str(arguments.folder.resolve())
    print(f"Wrote {folder}.")
    if ":" in folder:
        print("LOCAL_KERNELS splits at each colon, so give it a relative path to the folder, or move the folder.")
    else:
        print(f"To load it in FlashAttention-2's place:\nexport LOCAL_KERNELS={REPLACED}={shlex.quote(folder)}")
    return 0


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path


def _chart(text: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib: pip install matplotlib")
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    return _writable(text)
