"""`python -m recomputed` shows the scheduler at work on this machine. It also has `forecast` and `build`."""

import sys

from recomputed._demo import command as demo
from recomputed._forecast import command as forecast
from recomputed._native import build

if __name__ == "__main__":
    command = {"build": build.main, "forecast": forecast.main}.get("".join(sys.argv[1:2]))
    sys.exit(demo.main() if command is None else command(sys.argv[2:]))
