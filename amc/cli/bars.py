"""Progress on the terminal: bars, or plain lines where the output goes to a file or a pipe."""

import time
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Self, TypeVar

import rich.progress
from rich.console import Console
from rich.table import Column

from amc.progress import Progress

T = TypeVar("T")
LINE_EVERY = 15.0  # seconds between plain lines


class Bars(Progress):
    """A bar for each phase in progress, and a line for each that has ended."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(compact=True),
            rich.progress.TextColumn(
                "left  {task.fields[status]}", markup=False, table_column=Column(ratio=1)
            ),
            console=console,
            expand=True,
            transient=True,
            refresh_per_second=4,
            redirect_stderr=False,
            disable=not console.is_interactive,
        )

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.bars.stop()

    def track(self, items: Iterable[T], phase: str, total: int | None = None) -> Iterator[T]:
        total = total or length_hint(items) or None
        self.bars.add_task(phase, total=total, status="")
        task = self.bars.tasks[-1]
        start = last_line = time.monotonic()
        try:
            for item in items:
                yield item
                self.bars.advance(task.id)
                if not self.console.is_interactive and time.monotonic() - last_line >= LINE_EVERY:
                    last_line = time.monotonic()
                    steps = f"{task.completed:.0f}"
                    if total:
                        left = (last_line - start) * (total / task.completed - 1)
                        steps += f"/{total}, {duration(max(left, 0))} left"
                    self._line(task, steps)
            if len(self.bars.tasks) == 1:
                self._line(task, f"done in {duration(time.monotonic() - start)}")
        finally:
            self.bars.remove_task(task.id)

    def status(self, text: str) -> None:
        for task in self.bars.tasks[-1:]:
            self.bars.update(task.id, status=text)

    def note(self, text: str) -> None:
        self.console.print(text, markup=False, soft_wrap=True)

    def _line(self, task: rich.progress.Task, text: str) -> None:
        status = task.fields["status"]
        self.note(f"{task.description}: {text}" + (f"; {status}" if status else ""))


def duration(seconds: float) -> str:
    """Such as 8 s or 3 min 20 s."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
