"""`python -m recomputed`: see the scheduler at work on this machine."""

import sys

from recomputed._demo.command import main

if __name__ == "__main__":
    sys.exit(main())
