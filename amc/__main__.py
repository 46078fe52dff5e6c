"""`python -m amc`, the same as `amc`."""

import sys

from amc.cli import main

if __name__ == "__main__":
    sys.exit(main())
