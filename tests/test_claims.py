"""The claims page, with tiny samples."""

import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")
sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.claims import page
from benchmarks.claims.__main__ import DOCS, EXPERIMENTS, main


def test_the_experiments_run_and_the_page_in_docs_has_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_save", lambda figure, path: path.touch())  # Drawing takes most of the time.
    cheap = [name for name in EXPERIMENTS if name != "fisher"]  # It compiles for longer than any other runs.
    main(["--quick", "--out", str(tmp_path), "--only", *cheap])
    made, kept = ((folder / "claims.md").read_text(encoding="utf-8") for folder in (tmp_path, DOCS))
    drawn, published = (re.findall(r"\]\((figures/.*)\)", text) for text in (made, kept))
    assert (len(drawn), len(published)) == (len(cheap), len(EXPERIMENTS))
    assert all((DOCS / picture).exists() for picture in published)
    assert "give 0.141421, 0.141421, 0.141421." in made


def test_a_claim_that_fails_is_named_at_the_top(tmp_path):
    findings = [page.Finding("Up is up.", True, "It was."), page.Finding("Down is up.", False, "It was not.")]
    page.write({"x": page.Section("Directions", "We looked.", page.panels()[0], findings)}, tmp_path)
    top, _, body = (tmp_path / "claims.md").read_text(encoding="utf-8").partition("## Directions")
    assert "Down is up." in top
    assert "Up is up." not in top
    assert "*Down is up.* **We find otherwise.**" in body
    assert (tmp_path / "figures" / "claims-x.png").read_bytes().startswith(b"\x89PNG")


def test_a_partial_run_cannot_replace_the_page_in_docs():
    with pytest.raises(SystemExit):
        main(["--quick"])
