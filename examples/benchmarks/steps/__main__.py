import sys

from examples.benchmarks.steps.command import main

if __name__ == "__main__":
    sys.exit(main())
