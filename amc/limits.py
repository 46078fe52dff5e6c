"""Budgets as people write them: 0.5, 50%, 150M or 8ms."""

import numbers
import re
from dataclasses import dataclass

from amc.errors import AmcError

_COUNTS = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9}
UNITS = {"flops": _COUNTS, "params": _COUNTS, "latency": {"us": 1e3, "ms": 1e6, "s": 1e9}}
"""By kind of budget. Latency is counted in nanoseconds."""
LEAST_BARE_COUNT = 1000
"""A smaller number without a unit is more likely a percentage than a count."""


@dataclass(frozen=True)
class Limit:
    given: float | str
    """A fraction of the original's cost, or else the text of an amount."""
    amount: int | None = None

    @classmethod
    def read(cls, kind: str, given: object) -> "Limit":
        text = repr(float(given)) if isinstance(given, numbers.Real) else str(given).strip()
        if match := re.fullmatch(
            r"((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?) ?(%|[a-zA-Z]*)", text
        ):
            number, unit = float(match[1]), match[2]
            if unit in ("", "%") and 0 < (fraction := number / (100 if unit else 1)) < 1:
                return cls(fraction)
            if unit in UNITS[kind] and (amount := round(number * UNITS[kind][unit])):
                return cls(match[1] + unit, amount)
            if not unit and kind != "latency" and number >= LEAST_BARE_COUNT:
                return cls(str(round(number)), round(number))
        example = "a time, such as 8ms" if kind == "latency" else "a count, such as 150M"
        raise AmcError(
            f"{kind} is the fraction kept, above 0 and below 1 (0.5 or 50%), or {example}, "
            f"not {given}"
        )

    def of(self, original: int) -> int:
        """The most that a model may cost, when its original costs this much."""
        return self.amount or int(float(self.given) * original)

    @property
    def label(self) -> str:
        """For the name of a folder."""
        return str(self.given) if self.amount else f"{100 * float(self.given):g}"
