"""`python -m recomputed` shows the scheduler at work on this machine, and `... build` compiles its engine."""

import sys

from recomputed._demo.command import main
from recomputed._native import build

if __name__ == "__main__":
    sys.exit(build.main(sys.argv[2:]) if sys.argv[1:2] == ["build"] else main())
