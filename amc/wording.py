"""How figures are put into words, alike in the terminal and in the report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from amc.summary import Drop, Figures, Summary

COSTS = {"flops": "FLOPs", "params": "parameters", "latency": "latency"}
AGREEMENT = "Agreement is how often the top class is the original's; it is not accuracy."


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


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


def size(resolution: Sequence[int] | None) -> str:
    return "×".join(map(str, resolution or ()))


def speed_up(figures: Figures, original: Figures) -> str:
    if not (figures.latency and original.latency):
        return "-"
    return f"{original.latency / figures.latency:.2f}×"


def quality(figures: Figures) -> Literal["score", "agreement", "divergence"]:
    """The field that best says how good a model is, of those that were measured."""
    if figures.score is not None:
        return "score"
    return "divergence" if figures.agreement is None else "agreement"


def quality_name(summary: Summary, field: str) -> str:
    return summary.metric if field == "score" else field


def quality_value(figures: Figures, field: str) -> str:
    value = getattr(figures, field)
    return f"{value:.3g}" if field == "divergence" else percent(value)


def worth(summary: Summary) -> list[str]:
    """What a run's figures were measured on, and what follows from that."""
    samples = f"{summary.samples:,}"
    sentences = [
        {
            "synthetic": f"Measured on {samples} synthetic images, so no accuracy is claimed.",
            "test": f"Measured on the {samples} samples of the test data.",
            "held-out": f"Measured on {samples} samples held out of the run's data. A model scores "
            "higher on images that it was trained on: --test-data takes unseen ones.",
        }[summary.measured_on]
    ]
    if "synthetic" in summary.counts:
        sentences.append(
            "Pruned with synthetic images: a few hundred real ones (--data) do better."
        )
    return sentences


def drop(found: Drop, metric: str) -> str:
    """The loss with its interval, and what would narrow that."""
    interval = f"95% interval: {found.low:.1f} to {found.high:.1f}"
    sentence = f"The drop in {metric} is {found.points:.1f} points ({interval})."
    if found.enough is None:
        return sentence
    return f"{sentence} About {found.enough:,} samples would narrow it to a point each way."


def by_reason(frozen: dict[str, str]) -> dict[str, list[str]]:
    """The frozen layers, under each reason."""
    layers = defaultdict(list)
    for layer, reason in frozen.items():
        layers[reason].append(layer)
    return dict(layers)
