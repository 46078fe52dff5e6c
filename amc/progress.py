"""How long phases report on themselves."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Silent. The CLI passes a subclass that draws bars."""

    def track(self, items: Iterable[T], phase: str, total: int | None = None) -> Iterator[T]:
        """Yield `items`, each one step of `phase`. `total` defaults to their length."""
        yield from items

    def status(self, text: str) -> None:
        """Show `text`, such as the best result so far, beside the current phase."""

    def note(self, text: str) -> None:
        """Tell the user something that should stay on screen."""


SILENT = Progress()
