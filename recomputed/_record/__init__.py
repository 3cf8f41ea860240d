"""Watches the forward pass, and notes how to make each value again."""
