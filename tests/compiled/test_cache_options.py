"""FP8, chunks, packed rows and a shared prefix compile under each Triton. The interpreter runs none of FP8's PTX."""

import pytest
from compiled.test_offline import TRITONS, compile_calls
from support.cache_cases import CacheCase


@pytest.mark.parametrize("version", TRITONS)
def test_they_fit(version):
    calls = [
        ("sm_90", CacheCase(dim=128, page=16, fp8="all", queries=(1, 2, 1, 1), new=(1, 2, 1, 1), chunk=64)),
        ("sm_89", CacheCase(dim=256, fp8="cache", queries=140, rotary=32, rotary_shift=1, chunk=64)),
        ("sm_80", CacheCase((200, 130), page=16, prefix=128)),
    ]
    records = compile_calls(version, [("triton", architecture, "bfloat16", case) for architecture, case in calls])
    kernels = {record["kernel"].removeprefix("portable_") for record in records}
    assert kernels == {"decode", "merge", "append", "forward", "share"}
