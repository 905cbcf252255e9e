"""Pages as headless Chromium shows them."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from html import unescape
from pathlib import Path

import pytest

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]

# The pages allow no scripts, so a page around them does the measuring, with one frame for each width.
_MEASURE = """
const measure = frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(section => section.open = true);
  return {
    text: page.body.innerText,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    tags: [...new Set(all("*").map(element => element.localName))],
    chart_widths: all("figure > svg").map(chart => chart.getBoundingClientRect().width),
    line_lengths: all("polyline").map(line => line.points.length && line.getTotalLength()),
    requests: frame.contentWindow.performance.getEntriesByType("resource").length,
  };
};
onload = () => {
  const result = JSON.stringify([...document.querySelectorAll("iframe")].map(measure));
  document.body.replaceChildren(Object.assign(document.createElement("pre"), {textContent: result}));
};
"""


def chromium(*arguments):
    browser = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [browser, *_FLAGS, f"--user-data-dir={profile}", *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


def rendered(path):
    """The page's DOM, as text."""
    return chromium("--dump-dom", Path(path).resolve().as_uri())


def measured(path, widths=(360, 1280)):
    """For each width, what the laid-out page holds."""
    source = Path(path).resolve().as_uri()
    frames = "".join(f'<iframe width="{width}" height="800" src="{source}"></iframe>' for width in widths)
    with tempfile.TemporaryDirectory() as folder:
        outer = Path(folder, "outer.html")
        outer.write_text(f"<!doctype html><body>{frames}<script>{_MEASURE}</script>")
        dom = chromium("--allow-file-access-from-files", "--dump-dom", outer.as_uri())
    return json.loads(unescape(re.search("<pre>(.*)</pre>", dom, re.DOTALL)[1]))
