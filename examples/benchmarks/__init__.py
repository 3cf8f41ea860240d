"""Benchmarks. Run each from the checkout, as `python -m examples.benchmarks.<name> --help`."""
