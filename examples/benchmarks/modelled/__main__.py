import sys

from examples.benchmarks.modelled.command import main

if __name__ == "__main__":
    sys.exit(main())
