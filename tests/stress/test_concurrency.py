"""Forward passes, backward passes and decode steps at once, in threads on their own streams."""

import sys

import torch
from support import draws, stress
from support.processes import run_python

ROUNDS = 200 if stress.DEVICE == "cuda" else 1


def test_mixed_calls():
    stress.run_together(draws.MIXED * 2, ROUNDS)
    for case in draws.MIXED:
        stress.check(case, None, torch.bfloat16)


def test_a_race_to_the_first_compile(tmp_path):
    """In a new process, so that the threads also race to import the backends and to set up Triton's driver."""
    code = """
import warnings
import torch, pureflash
from support import draws, stress

warnings.simplefilter("error", pureflash.FallbackWarning)
stress.run_together([draws.TRAINING, draws.DECODING] * 3, 1)
stress.check(draws.DECODING, None, torch.bfloat16)
"""
    run_python(tmp_path, "-c", code, sites=sys.path, TRITON_CACHE_DIR=str(tmp_path))
