"""The benchmark: `python -m benchmarks` measures everything and rewrites docs/benchmark.md."""
