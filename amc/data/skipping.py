"""Image files that cannot be read are named, counted and left out."""

from collections.abc import Sequence

from amc.errors import AmcError

NAMED = 20
"""The most files that one note names."""


class BadImage(AmcError):
    """An image file cannot be read. The message is its name and its fault."""

    position = -1
    """The sample's position in its source, once that is known."""


def skipped_note(faults: Sequence[str], count: int, total: int) -> str:
    more = f"; and {len(faults) - NAMED:,} more" if len(faults) > NAMED else ""
    named = "; ".join(faults[:NAMED])
    return f"Skipped {count:,} of {total:,} images that cannot be read: {named}{more}"


def refuse_mostly_bad(faults: Sequence[str], tried: int) -> None:
    if 2 * len(faults) > tried:
        raise AmcError(f"{len(faults):,} of {tried:,} images cannot be read, such as {faults[0]}")


class Skipped:
    """The bad images that turn up while a source is in use. All of its views share one."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.positions: set[int] = set()
        self.faults: list[str] = []
        self._told = 0

    def add(self, bad: BadImage) -> None:
        self.positions.add(bad.position)
        self.faults.append(str(bad))
        refuse_mostly_bad(self.faults, self.total)

    def news(self) -> list[str]:
        """A note of the bad images found since the last call, if there are any."""
        new, self._told = self.faults[self._told :], len(self.faults)
        return [skipped_note(new, self._told, self.total)] if new else []
