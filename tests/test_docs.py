"""The Python in the manual runs: each page's blocks in order, in one process, in a folder of its own."""

import os
import re
import shutil
from pathlib import Path

import pytest
from probes import python

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(<!-- not run -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(text):
    """The blocks, each at its line in the page, so that a traceback points to the right place."""
    script = ""
    for match in BLOCK.finditer(text):
        if not match[1]:
            script += "\n" * (text.count("\n", 0, match.start(2)) - script.count("\n")) + match[2]
    return script


def test_marked_blocks_are_left_out_and_the_rest_keep_their_lines():
    page = "Text\n```python\na = 1\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd = 2\n```\n"
    assert [(n, line) for n, line in enumerate(script_of(page).split("\n"), 1) if line] == [(3, "a = 1"), (13, "d = 2")]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if script_of(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    as_a_user = {name: value for name, value in os.environ.items() if name != "JAX_NUMPY_RANK_PROMOTION"}
    finished = python(script, cwd=tmp_path, env=as_a_user)
    assert finished.returncode == 0, finished.stderr
