"""What a test can ask of the software GPU."""

import ctypes

_runtime = ctypes.CDLL(None)
#: False on a real GPU, and with no GPU at all.
IS_PRESENT = hasattr(_runtime, "software_gpu_take_races")


def take_races():
    """The races found since the last call. Any that are never taken make the process exit with status 66."""
    if not IS_PRESENT:
        return []
    _runtime.software_gpu_take_races.restype = ctypes.c_char_p
    return _runtime.software_gpu_take_races().decode().splitlines()
