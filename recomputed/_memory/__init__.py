"""Holds values within the budget: admits, evicts, reloads and replays."""
