"""`register` with libraries that are missing, or of a release that does not fit."""

import sys

import pytest

import pureflash

pytest.importorskip("diffusers")


def remove(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)


def make_old(monkeypatch):
    """Like a diffusers from before it had attention backends."""
    monkeypatch.delitem(sys.modules, "pureflash.integrations.diffusers_registry", raising=False)
    remove(monkeypatch, "diffusers.models.attention_dispatch")


def test_by_default_it_serves_both():
    from diffusers.models.attention_dispatch import AttentionBackendName
    from transformers import AttentionInterface

    pureflash.register()
    pureflash.register()
    assert "pureflash2" in AttentionInterface() and list(AttentionBackendName).count("pureflash") == 1


def test_one_that_does_not_fit_does_not_stop_the_other(monkeypatch):
    make_old(monkeypatch)
    with pytest.warns(UserWarning, match="cannot be added to diffusers.*attention_dispatch"):
        pureflash.register()


def test_one_that_does_not_fit_raises_if_named_or_alone(monkeypatch):
    make_old(monkeypatch)
    with pytest.raises(pureflash.BackendError, match="cannot be added to diffusers"):
        pureflash.register("transformers", "diffusers")
    remove(monkeypatch, "transformers")
    with pytest.raises(pureflash.BackendError, match="cannot be added to diffusers"):
        pureflash.register()


@pytest.mark.parametrize(
    ("names", "message"),
    [((), "neither is installed"), (("diffusers",), "diffusers, which is not"), (("vllm",), "must be one of")],
)
def test_a_missing_library_is_named(monkeypatch, names, message):
    remove(monkeypatch, "transformers")
    remove(monkeypatch, "diffusers")
    with pytest.raises(pureflash.InputError, match=message):
        pureflash.register(*names)
