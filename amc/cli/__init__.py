"""The `amc` command: arguments in, terminal output out."""

import atexit
import gc
import sys
from collections.abc import Sequence
from typing import Any

from amc.cli.arguments import Command, Finetune, Train
from amc.cli.jobs import job_of, next_steps
from amc.cli.parsing import UsageError, parse
from amc.cli.streams import guarded_streams
from amc.errors import AmcError
from amc.storage.run import Finished, Job


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    atexit.register(gc.freeze)  # or Python takes over a second to collect PyTorch as it exits
    argv, job = sys.argv[1:] if argv is None else argv, None
    with guarded_streams() as stdout:
        try:
            arguments = parse(argv)
            if isinstance(arguments, Train | Finetune):
                job = job_of(arguments)
            status = _run(arguments, job)
        except SystemExit as stop:  # as after --help
            if stop.code or not stdout.failure():
                raise
            status = 0
        except (AmcError, OSError, MemoryError, RuntimeError) as error:
            if (cause := _cause(error)) is None:
                raise
            print("amc: error:", *cause.splitlines(), file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            print("amc: interrupted", *(next_steps(job) if job else ()), sep="\n", file=sys.stderr)
            return 130
        if failure := stdout.failure():
            done = f"the run is saved in {job.folder}" if job and job.folder else "all else is done"
            print(f"amc: error: cannot write to stdout: {failure}; {done}", file=sys.stderr)
            return status or 1
        return status


def _run(arguments: Command, job: Job[Any] | None) -> int:
    """The commands import PyTorch: `--help`, typos and claiming the run do not wait for it."""
    if job is None:
        from amc.cli.commands import execute

        return execute(arguments)
    assert isinstance(arguments, Train | Finetune)
    try:
        with job:
            from amc.cli.commands import work

            return work(arguments, job)
    except Finished as finished:
        print(finished)
        return 0


def _cause(error: Exception) -> str | None:
    """What the user can put right; None for a fault of the program."""
    if isinstance(error, AmcError):
        return str(error)
    if isinstance(error, OSError):
        return error.filename and f"{error.filename}: {error.strerror}"
    torch = sys.modules.get("torch")  # it cannot have raised anything unless it was imported
    if isinstance(error, MemoryError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return "out of memory: use smaller inputs or another device"
    return None
