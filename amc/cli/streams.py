"""Standard streams that cannot end a run: a full disk or a closed pipe loses only the text."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class GuardedStream:
    """Passes text on to `stream`, and keeps the first error in place of raising it."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream or io.StringIO()  # Python has None for a stream that starts closed
        self._failure: str | None = None

    def write(self, text: str) -> int:
        with self._guard():
            self.stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._guard():
            self.stream.flush()

    def failure(self) -> str | None:
        """Why some of the text so far was lost, if any was."""
        self.flush()
        return self._failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error.strerror or str(error)
            # Or child processes would fail too, and so would Python's own flush as it exits.
            with suppress(io.UnsupportedOperation), open(os.devnull, "wb") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self.stream.fileno())


@contextmanager
def guarded_streams() -> Iterator[GuardedStream]:
    """Guard stdout and stderr, whoever prints to them, and yield stdout."""
    stdout, stderr = GuardedStream(sys.stdout), GuardedStream(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # such as a pipe whose encoding has no ×
        sys.stdout.reconfigure(errors="replace")
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield stdout
        finally:
            stdout.flush()
            stderr.flush()
