"""The host's cost of many kinds of step."""
