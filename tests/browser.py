"""Pages as headless Chromium shows them, driven over its DevTools pipe."""

import atexit
import base64
import functools
import json
import os
import select
import shutil
import subprocess
import tempfile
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
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]

_SETTLE = """(async () => {
  const pause = () => new Promise(done => requestAnimationFrame(() => setTimeout(done, 20)));
  window.plots = () => window.Bokeh ? Bokeh.index.roots.filter(view => view.frame) : [];
  const count = () => document.querySelectorAll("details[open] .chart").length;
  for (let tries = 0; tries < 1500; tries++) {
    await pause();
    if (document.readyState == "complete" && plots().filter(view => view.has_finished()).length >= count()) break;
  }
  await pause();
})()"""
_MEASURE = """({
  text: document.body.innerText,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  tags: [...new Set([...document.querySelectorAll("body *")].map(element => element.localName))],
  links: [...document.links].map(link => link.getAttribute("href")),
  clips: [...document.images].map(image => image.naturalWidth),
  charts: plots().map(view => ({
    title: view.model.title.text.text,
    width: view.frame.bbox.width,
    height: view.frame.bbox.height,
    axes: [view.model.below[0], view.model.left[0]].map(axis => axis.axis_label.text),
    legend: view.model.below[1]?.items.map(item => item.label.value) ?? [],
  })),
})"""


class Browser:
    def __init__(self):
        program = shutil.which("chromium") or pytest.skip("no chromium on PATH")
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # It reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null', "sh", program, *_FLAGS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([*command, f"--user-data-dir={self._profile.name}"], bufsize=0, **pipes)
        atexit.register(self._close)
        self._unread, self._session, self.events = b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params} | self._session).encode() + b"\0"
        )
        return self._until(lambda message: "id" in message)["result"]

    def run(self, script):
        answer = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, path, width=1280):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=width < 500
        )
        self.events.clear()
        self.call("Page.navigate", url=Path(path).resolve().as_uri())
        self.wait_for("Page.loadEventFired")
        self.settle()

    def wait_for(self, method, **params):
        while not any(params.items() <= event.items() for event in self._seen(method)):
            self.events.append(self._until(lambda message: True))

    def settle(self):
        self.run(_SETTLE)

    def mouse(self, x, y, click=False):
        for kind in ["mouseMoved", *["mousePressed", "mouseReleased"] * click]:
            button = {} if kind == "mouseMoved" else {"button": "left", "clickCount": 1}
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, **button)
        self.settle()

    def screenshot(self, path):
        width, height = self.run("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        Path(path).write_bytes(
            base64.b64decode(self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])
        )

    @property
    def problems(self):
        """Errors and warnings, and requests for anything but local files."""
        asked = (event["request"]["url"] for event in self._seen("Network.requestWillBeSent"))
        return [
            *self._seen("Runtime.exceptionThrown"),
            *self._seen("Log.entryAdded"),
            *(call for call in self._seen("Runtime.consoleAPICalled") if call["type"] in ("error", "warning")),
            *(url for url in asked if not url.startswith(("file:", "data:", "blob:"))),
        ]

    def _seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _until(self, is_wanted):
        while True:
            while b"\0" not in self._unread:
                assert select.select([self._process.stdout], [], [], 60)[0], "Chromium does not answer"
                more = self._process.stdout.read(2**20)
                assert more, "Chromium has ended"
                self._unread += more
            text, self._unread = self._unread.split(b"\0", 1)
            if is_wanted(message := json.loads(text)):
                return message
            self.events.append(message)

    def _close(self):
        self._process.communicate()  # It ends when its pipe does.
        self._profile.cleanup()


browser = functools.cache(Browser)


def measured(path, widths=(360, 1280)):
    """For each width, what the page holds once every section is open. It must load cleanly, and fit."""
    for width in widths:
        browser().open(path, width)
        browser().run("document.querySelectorAll('details').forEach(section => section.open = true)")
        browser().settle()
        view = browser().run(_MEASURE)
        assert not browser().problems, browser().problems
        assert view["overflow"] == 0, view["overflow"]
        assert all(chart["width"] > 180 and chart["height"] > 100 for chart in view["charts"]), view["charts"]
        assert all((Path(path).parent / link).exists() for link in view["links"])
        yield view
