"""`pureflash check`, on the trials whose kernels other tests compile anyway."""

from pureflash import cli
from pureflash.diagnostics import accuracy
from pureflash.diagnostics.trials import Trial


def test_each_backend_passes(target, monkeypatch, capsys):
    trial = Trial("short", ((70, 90),), dtype=target.dtype, causal=True)
    monkeypatch.setattr(accuracy, "TRIALS", [trial])
    assert cli.main(["check", "--backend", target.backend, "--device", target.device]) == 0
    assert capsys.readouterr().out.endswith("1 passed, 0 failed.\n")
