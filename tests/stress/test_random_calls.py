"""Seeded random calls over all options against the oracle. Outputs and unused rows hold NaN beforehand."""

import pytest
from conftest import TARGETS
from support import draws, stress

FORCIBLE = {target.backend for target in TARGETS if not target.interpreted}


@pytest.mark.parametrize("family", draws.FAMILIES)
def test_family(family):
    failures = []
    with stress.poisoning():
        for case, backend, dtype, seed in draws.draws(family):
            try:
                stress.check(case, backend if backend in FORCIBLE else None, dtype, seed)
            except Exception as error:
                failures.append(f"stress.check({case}, {backend!r}, {dtype}, {seed})\n    {error!r:.400}")
    if failures:
        pytest.fail("\n".join([f"{len(failures)} of {draws.DRAWS} draws fail:", *failures]), pytrace=False)


def test_the_families_have_every_value_of_every_option():
    for options in (draws.HOPPER_OPTIONS, draws.PORTABLE_OPTIONS, draws.CACHE_OPTIONS):
        families = [family for family in draws.FAMILIES.values() if family.keys() == options.keys()]
        for name, values in options.items():
            assert {family[name] for family in families} == set(values), name
