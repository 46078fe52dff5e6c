"""The `amc` command: arguments in, terminal output out."""

import atexit
import gc
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from amc.cli.advice import next_steps
from amc.cli.arguments import Command, Compress, Finetune, Train
from amc.cli.parsing import UsageError, given, parse
from amc.cli.streams import guarded_streams
from amc.errors import AmcError
from amc.settings import CompressSettings, Settings, Tuning
from amc.storage.run import Finished
from amc.workflows.request import Request, open_request


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    atexit.register(gc.freeze)  # or Python takes over a second to collect PyTorch as it exits
    argv, request = sys.argv[1:] if argv is None else argv, None
    with guarded_streams() as stdout:
        try:
            with _open(arguments := parse(argv)) as request:
                # This imports PyTorch: `--help`, typos and claiming the run do not wait for it.
                from amc.cli.commands import execute

                status = execute(arguments, request)
        except Finished as finished:
            print(finished)
            status = 0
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
            steps = next_steps(request) if request else ()
            print("amc: interrupted", *steps, sep="\n", file=sys.stderr)
            return 130
        if failure := stdout.failure():
            folder = request and request.run.folder
            done = f"the run is saved in {folder}" if folder else "all else is done"
            print(f"amc: error: cannot write to stdout: {failure}; {done}", file=sys.stderr)
            return status or 1
        return status


def _open(arguments: Command) -> AbstractContextManager[Request[Any] | None]:
    """The request of a command that makes a model."""
    options = given(arguments)
    out, resume = options.pop("out", None), options.pop("resume", None)
    if isinstance(arguments, Train):
        return open_request(Settings, options, out, resume, default_folder=True)
    if isinstance(arguments, Finetune):
        return open_request(Tuning, options, out, resume, default_folder=True)
    return (
        open_request(CompressSettings, options)
        if isinstance(arguments, Compress)
        else nullcontext()
    )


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
