"""The package's one exception."""


class OffloadError(RuntimeError):
    """Bytes could not be moved out or brought back."""
