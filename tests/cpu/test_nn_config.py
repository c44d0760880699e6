"""`AttentionConfig`, and the YAML files that it is read from."""

import os
import subprocess
import sys

import pytest

import pureflash
from pureflash.nn import AttentionConfig

TEXT = """\
# Größe: klein
embed_dim: 256
num_heads: 8
num_kv_heads: 2
causal: true
window_size: [63, 0]
rotary_dim: 32
rotary_base: 1e6
"""
CONFIG = AttentionConfig(256, 8, 2, causal=True, window_size=(63, 0), rotary_dim=32, rotary_base=1_000_000.0)


@pytest.fixture
def read(tmp_path):
    pytest.importorskip("yaml")

    def read(text, encoding="utf-8"):
        (tmp_path / "layer.yaml").write_bytes(text.encode(encoding))
        return AttentionConfig.from_yaml(tmp_path / "layer.yaml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_files_as_editors_save_them(read, encoding, line_end):
    assert read(TEXT.replace("\n", line_end), encoding) == CONFIG


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "softcapp: 30", "the key 'softcapp' is unknown; did you mean softcap"),
        (TEXT + "layers: 30", "the key 'layers' is unknown; the keys are embed_dim, num_heads"),
        (TEXT + "causal: false", "line 9 gives the key causal a second time"),
        (TEXT + "dropout_p: 0,1", "dropout_p is the text '0,1'; it must be a finite number"),
        (TEXT + "softcap:", "softcap is None"),
        (TEXT.replace("true", "'no'"), "causal is the text 'no'; it must be true or false"),
        (TEXT.replace("[63, 0]", "64"), r"window_size is 64; it must be two whole numbers, \[left, right\]"),
        (TEXT.replace("num_heads: 8\n", ""), "the key num_heads is missing"),
        (TEXT.replace("embed_dim: ", "embed_dim:\xa0"), "(?s)line 3.*no-break spaces"),
        (f"```yaml\n{TEXT}```", "(?s)line 1.*code fence"),
        (TEXT.replace("true", "!!bool maybe"), "not valid YAML: 'maybe'"),
        pytest.param("[" * 3000, "not valid YAML: maximum recursion", id="deep"),
        ("", "it holds nothing"),
        pytest.param("#" * 70_000, "the limit for a file of settings is 65536", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, text, message):
    with pytest.raises(pureflash.InputError, match=message) as caught:
        read(text)
    assert "layer.yaml: " in str(caught.value)


def test_a_legacy_encoding_is_named(read):
    with pytest.raises(pureflash.InputError, match=r"(?s)invalid start byte.*in UTF-8"):
        read(TEXT, "cp1252")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_heads": 0}, "num_heads is 0; it must be above 0"),
        ({"num_heads": True}, "num_heads is True; it must be a whole number"),
        ({"num_heads": 3}, "embed_dim is 64; it must be a multiple of num_heads, 3"),
        ({"num_kv_heads": 3}, "num_kv_heads is 3; it must be a divisor"),
        ({"head_dim": 1024}, "the limit is 512"),
        ({"rotary_dim": 32}, "rotary_dim is 32; it must be even, from 0 to the head size, 16"),
        ({"rotary_base": 500.0}, "above 0 for rotary_base to have an effect"),
        ({"window_size": (-2, 0)}, r"window_size is \(-2, 0\)"),
        ({"softmax_scale": float("nan")}, "softmax_scale is nan"),
        ({"softcap": -1}, "softcap is -1"),
        ({"dropout_p": 1}, "dropout_p is 1"),
        ({"dropout_p": 0.1, "softcap": 30}, "0 with a softcap"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(pureflash.InputError, match=message):
        AttentionConfig(**{"embed_dim": 64, "num_heads": 4} | settings)


def test_submodules_are_imported_on_demand_and_pyyaml_only_for_files():
    code = """
import sys
sys.modules["yaml"] = None
import pureflash
for name in ("nn", "fa3", "distributed"):
    assert f"pureflash.{name}" not in sys.modules and getattr(pureflash, name)
assert not hasattr(pureflash, "nothing")
pureflash.nn.Attention(pureflash.nn.AttentionConfig(8, 2)).config.from_yaml("layer.yaml")
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stderr.endswith("from_yaml needs PyYAML: pip install pyyaml\n")
