"""The `amc` command: arguments in, terminal output out."""

import atexit
import gc
import re
import sys
from collections.abc import Sequence

from amc.artifacts.job import Finished
from amc.cli.arguments import Finetune, Train
from amc.cli.jobs import job_of, next_steps
from amc.cli.parsing import UsageError, parse
from amc.errors import AmcError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    atexit.register(gc.freeze)  # or Python takes over a second to collect PyTorch as it exits
    argv, job = sys.argv[1:] if argv is None else argv, None
    try:
        arguments = parse(argv)
        # The commands import PyTorch: `--help`, typos and claiming the run do not wait for it.
        if isinstance(arguments, Train | Finetune):
            with (job := job_of(arguments, argv)):
                from amc.cli.commands import work

                return work(arguments, job) or 0
        from amc.cli.commands import execute

        return execute(arguments) or 0
    except Finished as finished:
        print(finished)
    except (AmcError, OSError, MemoryError, RuntimeError) as error:
        if (cause := _cause(error)) is None:
            raise
        print("amc: error:", *cause.splitlines(), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("amc: interrupted", *(next_steps(job) if job else ()), sep="\n", file=sys.stderr)
        return 130
    return 0


def _cause(error: Exception) -> str | None:
    """What the user can put right; None for a fault of the program."""
    if isinstance(error, AmcError):
        return str(error)
    if isinstance(error, OSError):
        return error.filename and f"{error.filename}: {error.strerror}"
    if "home directory" in str(error):
        return "a path starts with ~, and there is no such home folder"
    # PyTorch's CPU allocator has no error type of its own.
    if isinstance(error, MemoryError) or re.search("(allocate|of) memory", str(error)):
        return "out of memory: use smaller inputs or another device"
    return None
