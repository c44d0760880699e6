"""`pureflash check` passes a right backend, and fails a wrong one."""

import re

import pytest
import torch

from pureflash import cli
from pureflash.backends import torch as torch_backend
from pureflash.diagnostics.trials import TRIALS
from pureflash.errors import BuildError


def check(capsys, backend="torch"):
    status = cli.main(["check", "--device", "cpu", "--backend", backend])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def failed(text):
    return re.findall(r"^torch +(.+?)  .*FAILED", text, re.M)


def test_the_torch_backend_passes_every_trial(capsys):
    status, text = check(capsys)
    assert status == 0 and text.endswith(f"{len(TRIALS)} passed, 0 failed.\n")


@pytest.mark.parametrize(
    ("lost", "names"),
    [({"softcap": 0.0}, ["softcap"]), ({"window_left": -1}, ["window"]), ({"mask": None}, ["attn_mask"])],
)
def test_a_lost_option_fails_its_trial(monkeypatch, capsys, lost, names):
    forward = torch_backend.forward
    monkeypatch.setattr(torch_backend, "forward", lambda problem: forward(problem._replace(**lost)))
    status, text = check(capsys)
    assert (status, failed(text)) == (1, names)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_gradient_fails(monkeypatch, capsys, factor):
    def backward(*arguments, right=torch_backend.backward):
        gradients = right(*arguments)
        return gradients._replace(dv=gradients.dv * factor)

    monkeypatch.setattr(torch_backend, "backward", backward)
    status, text = check(capsys)
    assert (status, failed(text)) == (1, [trial.name for trial in TRIALS if trial.layout != "paged"])


def test_a_refusal_is_skipped_and_a_failed_build_is_not(monkeypatch, capsys):
    def forward(problem):
        raise BuildError("no C compiler")

    monkeypatch.setattr(torch_backend, "refusal", lambda problem, _: "no softcap" if problem.softcap else None)
    status, text = check(capsys)
    assert status == 0 and "skipped: no softcap" in text
    monkeypatch.setattr(torch_backend, "forward", forward)
    status, text = check(capsys)
    assert status == 1 and len(failed(text)) == len(TRIALS) - 1 and "no C compiler" in text


def test_checking_nothing_is_no_success(capsys):
    status, text = check(capsys, "hopper")
    assert status == 2 and "capability 9.0" in text and "nothing was checked" in text


def test_a_device_that_holds_no_numbers_is_refused(capsys):
    assert cli.main(["check", "--device", "meta"]) == 2
    assert "the device 'meta' cannot be used" in capsys.readouterr().err
