"""Moves weights, gradients and optimizer state to a tier and back, for `RecomputeScheduler.manage`."""
