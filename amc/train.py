"""`python -m amc.train`, the same as `amc train`."""

import sys

from amc.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
