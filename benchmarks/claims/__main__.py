"""Run the experiments, and write claims.md with its figures."""

import argparse
import sys
import time
from pathlib import Path

import threadpoolctl

from benchmarks.claims import bowl, estimators, first_order, metrics, page, recht, step_sizes

EXPERIMENTS = {
    "dimension": bowl.dimension,
    "offset": estimators.offset,
    "horizon": estimators.horizon,
    "price": bowl.price,
    "smoothing": estimators.smoothing,
    "estimators": estimators.beside_the_truth,
    "step-size": step_sizes.step_size,
    "natural": metrics.natural,
    "fisher": metrics.fisher,
    "cma": step_sizes.cma,
    "double-integrator": recht.double_integrator,
    "laplacian": recht.laplacian,
    "first-order": first_order.first_order,
}
DOCS = Path(__file__).parents[2] / "docs"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.claims", description=__doc__)
    parser.add_argument("--out", type=Path, help="a folder, in place of docs/")
    parser.add_argument("--quick", action="store_true", help="tiny samples, only to see that everything runs")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, help="just these experiments")
    options = parser.parse_args(arguments)
    if (options.quick or options.only) and not options.out:
        parser.error("--quick and --only need --out, so that docs/ keeps the whole page")
    sections = {}
    with threadpoolctl.threadpool_limits(1, "blas"):
        for name in options.only or EXPERIMENTS:
            began = time.process_time()
            sections[name] = EXPERIMENTS[name](options.quick)
            print(f"{name}: {time.process_time() - began:.1f} s", file=sys.stderr)
    page.write(sections, options.out or DOCS)


if __name__ == "__main__":
    main()
