"""python -m benchmarks [SECTION ...]: measure those sections, or all, and rewrite docs/benchmark.md.

`mujoco:TASK`, `reliability:TASK` and `quality:TASK` measure one task of those sections.
`page` only rewrites the page, from results.json.
"""

import contextlib
import importlib.metadata
import json
import platform
import re
import string
import subprocess
import sys
from pathlib import Path

from benchmarks import launch, learning, scaling, speed, time_to_threshold

HERE = Path(__file__).parent
RESULTS, DOCS = HERE / "results.json", HERE.parent / "docs"
SECTIONS = {
    name.removeprefix("measure_"): module
    for module in (time_to_threshold, speed, learning, scaling)
    for name in vars(module)
    if name.startswith("measure_")
}


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    ours = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "mujoco", "gymnasium", "numpy"))
    kind = processor[1] if processor else platform.machine()
    return f"{len(launch.CORES)} cores ({kind}), Python {platform.python_version()}, {ours}"


def write_page(results):
    parts = {
        name: getattr(module, f"render_{name}")(results[name]) if name in results else "Not measured."
        for name, module in SECTIONS.items()
    }
    page = string.Template((HERE / "page.md").read_text()).substitute(parts, machine=results["machine"])
    (DOCS / "benchmark.md").write_text(page)
    if "mujoco" in results:
        time_to_threshold.plot(results["mujoco"], DOCS / "figures" / "time-to-threshold.png")


def main(names):
    if stray := {name.partition(":")[0] for name in names} - {*SECTIONS, "page"}:
        sys.exit(f"Unknown section {stray.pop()!r}. Choose from: {', '.join(SECTIONS)}, page.")
    if len(names) != 1:
        for name in names or SECTIONS:  # A process each, so that none inherits another's memory.
            subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
    elif names != ["page"]:
        name, _, task = names[0].partition(":")
        measure = getattr(SECTIONS[name], f"measure_{name}")
        with contextlib.chdir(launch.SCRATCH.name):  # Gymnasium leaves MuJoCo's log in the working folder.
            found = measure([task]) if task else measure()
        earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        found = earlier.get(name, {}) | found if task else found
        RESULTS.write_text(json.dumps(earlier | {name: found, "machine": machine()}) + "\n")
        print(f"## {name}\n{getattr(SECTIONS[name], f'render_{name}')(found)}\n", flush=True)
    write_page(json.loads(RESULTS.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
