"""How long phases report on themselves."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from amc.parallel import check_workers

T = TypeVar("T")


class Progress:
    """Silent but for notes, which it logs. The CLI passes a subclass that draws bars."""

    def track(self, items: Iterable[T], phase: str, total: int | None = None) -> Iterator[T]:
        """Yield `items`, each one step of `phase`. `total` defaults to their length."""
        yield from items

    def of(self, phase: str) -> Callable[[Iterable[Any]], Iterator[Any]]:
        """`track` for one phase, as `parallel.map` takes it."""
        return partial(self.track, phase=phase)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase of one step."""
        for _ in self.track([None], name):
            yield

    def status(self, text: str) -> None:
        """Show `text`, such as the best result so far, beside the current phase."""

    def note(self, text: str) -> None:
        """Tell the user something that should stay on screen."""
        logging.getLogger("amc").warning(text)


SILENT = Progress()


class Stopwatch(Progress):
    """Passes everything on to `progress`, times the phases, and ends them if a worker fails."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.start = time.monotonic()
        self.phases: defaultdict[str, float] = defaultdict(float)
        self.notes: list[str] = []

    def track(self, items: Iterable[T], phase: str, total: int | None = None) -> Iterator[T]:
        start = time.monotonic()
        try:
            for item in self.progress.track(items, phase, total):
                yield item
                check_workers()
        finally:
            self.phases[phase] += time.monotonic() - start

    def status(self, text: str) -> None:
        self.progress.status(text)

    def note(self, text: str) -> None:
        self.notes.append(text)
        self.progress.note(text)

    def seconds(self) -> dict[str, float]:
        found = {**self.phases, "total": time.monotonic() - self.start}
        return {phase: round(seconds, 2) for phase, seconds in found.items()}
