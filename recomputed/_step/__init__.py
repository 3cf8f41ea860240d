"""One training step: its hooks, its saved tensors and the work done ahead of its backward."""
