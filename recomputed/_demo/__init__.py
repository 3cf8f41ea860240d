"""The program behind `python -m recomputed`. The benchmarks share its model and its way of measuring."""
