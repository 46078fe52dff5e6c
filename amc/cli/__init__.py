"""The `amc` command: arguments in, terminal output out."""

import sys
from collections.abc import Sequence

from amc.cli.arguments import UsageError, parse
from amc.errors import AmcError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        from amc.cli.commands import execute  # PyTorch: `--help` and typos do not wait for it

        execute(arguments)
    except AmcError as error:
        print("amc: error:", *str(error).splitlines(), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("amc: interrupted", file=sys.stderr)
        return 130
    return 0
