"""A run as one HTML page that needs no other file, no script and no network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from amc.cost.units import COSTS, amount, count, milliseconds
from amc.model.resolution import pixels
from amc.report import wording
from amc.report.charts import cost_chart, search_chart
from amc.report.summary import Episode, Metrics, Summary
from amc.report.wording import quality_name, quality_value

STAGES = {
    "resolution": "the original on a smaller input",
    "uniform": "the same fraction of every layer",
    "sensitivity": "widths by each layer's sensitivity",
    "recovered": "pruned, then distilled",
    "finetuned": "distilled for longer",
}


@dataclass(frozen=True)
class _Headline:
    label: str
    value: str
    detail: str


def render(title: str, summary: Summary, episodes: list[Episode], command: str) -> str:
    """The page. `command` is the one that repeats the run."""
    quality = wording.shown_quality(summary)
    series, cost, plotted = _curve(summary)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files("amc.report").joinpath("report.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        summary=summary,
        models=wording.shown_models(summary),
        command=command,
        wording=wording,
        pixels=pixels,
        stages=STAGES,
        quality=quality,
        budget=[amount(kind, limit) for kind, limit in summary.budget.items()],
        headlines=_headlines(summary, quality),
        columns=_columns(summary, quality),
        curve_axes=f"{quality_name(summary, plotted)} against {COSTS[cost]}",
        curve=quality and cost_chart(series, cost, plotted),
        search=episodes and search_chart(episodes, summary.baselines),
        phases={phase: s for phase, s in summary.seconds.items() if phase != "total"},
    )


def _headlines(summary: Summary, quality: str | None) -> list[_Headline]:
    final, original = summary.final, summary.models.get("original")
    detail = "with the original" if quality == "agreement" else "from the original"
    if quality == "score":
        detail = f"from {quality_value(original, quality)}" if original else ""
    found = []
    if quality:
        found += [_Headline(quality_name(summary, quality), quality_value(final, quality), detail)]
    if original and original.latency and final.latency:
        times = " to ".join(milliseconds(each.latency) for each in (original, final))
        found.append(_Headline("measured speed-up", wording.speed_up(final, original), times))
    for cost in ("flops", "params"):
        now, before = getattr(final, cost), getattr(original, cost, 0)
        detail = f"{wording.percent(now / before)} of {count(before)}" if before else ""
        found.append(_Headline(COSTS[cost], count(now), detail))
    return found


def _columns(summary: Summary, quality: str | None) -> dict[str, list[str]]:
    """A cell for each model, under each figure that any of them has."""
    original = summary.models.get("original")
    cells: dict[str, Callable[[Metrics], str]] = {
        "speed-up": lambda row: wording.speed_up(row, original) if original else "-",
        "latency": lambda row: milliseconds(row.latency),
        "FLOPs": lambda row: count(row.flops),
        "parameters": lambda row: count(row.params),
    }
    if quality:
        cells = {quality_name(summary, quality): partial(quality_value, field=quality)} | cells
        cells["divergence"] = partial(quality_value, field="divergence")
    rows = wording.shown_models(summary).values()
    columns = {name: list(map(cell, rows)) for name, cell in cells.items()}
    return {name: column for name, column in columns.items() if set(column) != {"-"}}


def _curve(summary: Summary) -> tuple[dict[str, list[Metrics]], str, str]:
    """The series, and the fields for x and y. Without a curve, the table's models stand in."""
    series = {name: points for name, points in summary.curve.items() if points}
    series = series or {name: [figures] for name, figures in summary.models.items()}
    points = [point for points in series.values() for point in points]

    def first_known(*fields: str) -> str:
        return next(f for f in fields if all(getattr(point, f) is not None for point in points))

    cost = first_known(*summary.budget, "flops")
    enough = summary.samples >= wording.FEWEST_SAMPLES
    return series, cost, first_known("score", "agreement", "divergence") if enough else "divergence"
