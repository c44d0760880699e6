"""One line of the doctor's report."""

import importlib.metadata
from typing import NamedTuple


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str | None = None  # only a problem has one


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
