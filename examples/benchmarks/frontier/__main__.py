import sys

from examples.benchmarks.frontier.command import main

if __name__ == "__main__":
    sys.exit(main())
