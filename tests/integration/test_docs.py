"""The examples of every page.

A page's `python` blocks are one script, example.py. Its `bash` blocks run first, in the same shell, and may start the
script themselves. `sh` blocks, which install or publish, and blocks that download a model do not run.
"""

import re
import sys

import pytest
from support.processes import ROOT, run

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/*.md")]
STRICT = "import warnings, pureflash; warnings.simplefilter('error', pureflash.FallbackWarning)\n"
COMMANDS = """set -euo pipefail
python() { "$PYTHON" "$@"; }
pureflash() { python -m pureflash "$@"; }
torchrun() { python -m torch.distributed.run "$@"; }
"""


def examples(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    return "".join(block for block in blocks if "from_pretrained" not in block)


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(PAGES) if examples(page, "python") or examples(page, "bash")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_run(page, tmp_path):
    script, commands = examples(page, "python"), examples(page, "bash")
    for client in re.findall(r"^(?:import|from) (diffusers|kernels)\b", script, re.M):
        pytest.importorskip(client)
    (tmp_path / "example.py").write_text(STRICT + script, encoding="utf-8")
    commands += "" if "example.py" in commands else "python example.py\n"
    sites = [ROOT / "src", *ROOT.glob("packages/*/src")]
    output = run(tmp_path, "bash", "-c", f"{COMMANDS}{commands}echo done", sites=sites, PYTHON=sys.executable)
    assert output.endswith("done\n")
