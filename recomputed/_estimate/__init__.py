"""Finds what a step needs, and what each budget costs, by running it."""
