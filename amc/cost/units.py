"""Costs as they are written for people."""

COSTS = {"flops": "FLOPs", "params": "parameters", "latency": "latency"}


def count(number: float | None) -> str:
    if number is None:
        return "-"
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.2f} {unit}"
    return f"{number:g}"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def amount(kind: str, cost: int) -> str:
    """A cost of this kind, with its unit."""
    return milliseconds(cost / 1e9) if kind == "latency" else f"{count(cost)} {COSTS[kind]}"
