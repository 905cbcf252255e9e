"""The usual claims about policy gradient and random search, each put to a test: `python -m benchmarks.claims`."""
