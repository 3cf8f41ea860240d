"""Adapters for training frameworks. Each module imports its own framework; the core imports none."""
