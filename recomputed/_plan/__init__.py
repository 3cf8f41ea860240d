"""Learns from past steps what to evict early. Numbers only: no tensors, no streams."""
