"""The log of a step, as plain numbers. It knows nothing of residency or plans."""
