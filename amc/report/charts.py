"""The report's charts, as SVG whose text is text: the browser draws it, in any script."""

import warnings
from collections.abc import Callable
from io import StringIO
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from amc.cost.units import COSTS
from amc.model.resolution import pixels
from amc.report.summary import Episode, Metrics

BLUE, INK, MUTED, RULE = "#2563c9", "#1c2430", "#626d7c", "#e3e7ec"
COLOURS = {
    "original": INK,
    "resolution": "#1f8a70",
    "uniform": "#8a94a3",
    "sensitivity": "#cf7a1b",
    "pruned": "#7ba4e6",
}
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "amc",
    "text.parse_math": False,
    "font.size": 9.5,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.left": False,
    "ytick.labelcolor": MUTED,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
}
STEPS = [1, 2, 5, 10]
WINDOW = 9
"""Episodes in the running median. Each has its own images, so the lowest is partly luck."""


def search_chart(episodes: list[Episode], baselines: dict[str, float]) -> str:
    """Each episode's error, against that of the allocations that need no search."""

    def draw(axes: Axes) -> None:
        errors = [episode.error for episode in episodes]
        numbers = range(1, len(errors) + 1)
        median = [np.median(errors[max(0, n - WINDOW) : n]) for n in numbers]
        axes.plot(numbers, errors, "o", color=BLUE, alpha=0.3, markersize=3.5, markeredgewidth=0)
        axes.plot(numbers, median, color=BLUE, label="agent (running median)")
        for name, error in baselines.items():
            axes.axhline(error, color=COLOURS.get(name, MUTED), linestyle="--", lw=1.2, label=name)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=STEPS, integer=True, min_n_ticks=1))
        axes.set(xlabel="episode", ylabel="error")

    return _svg(draw)


def cost_chart(series: dict[str, list[Metrics]], cost: str, quality: str) -> str:
    """One field of `Metrics` against another, with a line for each series."""

    def draw(axes: Axes) -> None:
        for (name, points), marker in zip(series.items(), cycle("sDo^v"), strict=False):
            points = sorted(points, key=lambda point: getattr(point, cost))
            x, y = ([getattr(point, field) for point in points] for field in (cost, quality))
            axes.plot(x, y, marker=marker, color=COLOURS.get(name, BLUE), label=name)
            for point, place in zip(points, zip(x, y, strict=True), strict=True):
                # The rule's points are at the size of AMC's, and too close for a label each.
                if name != "sensitivity" and (label := pixels(point.resolution)):
                    offset = 0, -12 if name == "resolution" else 6
                    text = axes.annotate(label, place, offset, textcoords="offset points")
                    text.set(ha="center", size=8, color=MUTED)
        axes.margins(0.08, 0.12)
        axes.set_xlabel(COSTS[cost])
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=STEPS))
        axes.xaxis.set_major_formatter(EngFormatter("s" if cost == "latency" else ""))
        if quality != "divergence":
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    return _svg(draw)


def _svg(draw: Callable[[Axes], None]) -> str:
    """The chart is narrow enough to read on a phone, and ignores the user's matplotlib style."""
    text = StringIO()
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # matplotlib only measures the text
        figure = Figure(figsize=(5, 3.1), layout="constrained")
        axes = figure.add_subplot()
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=STEPS))
        draw(axes)
        figure.legend(loc="outside upper left", ncols=3, borderaxespad=0)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    _, tag, rest = text.getvalue().partition("<svg")
    return tag + rest
