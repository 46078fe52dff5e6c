"""What the commands print when they finish. Everything fits 80 columns."""

from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Column, Table

from amc.cost.units import count, milliseconds
from amc.model.resolution import pixels
from amc.report import wording
from amc.report.summary import Metrics, Summary
from amc.report.wording import percent, quality_name, quality_value
from amc.workflows.inspect import Inspection


def print_figures(
    console: Console, models: dict[str, Metrics], metric: str, quality: str | None
) -> None:
    """A row for each model, and a column for each figure up to `quality`, the best to be shown."""
    rows = list(models.values())
    columns: dict[str, Callable[[Metrics], str]] = {}
    if quality == "score":
        columns[metric] = lambda row: percent(row.score)
    elif quality == "agreement":
        columns["agreement"] = lambda row: percent(row.agreement)
    if quality and "original" in models:
        columns["divergence"] = lambda row: quality_value(row, "divergence")
    columns["FLOPs"] = lambda row: count(row.flops)
    if "original" in models:
        columns["kept"] = lambda row: percent(row.flops / models["original"].flops)
    columns["thop"] = lambda row: count(row.thop_flops)
    columns["params"] = lambda row: count(row.params)

    table = _table("", *columns)
    for name, row in models.items():
        cells = (cell(row) for cell in columns.values())
        table.add_row(name, *cells, style="bold" if row is rows[-1] else None)
    console.print()
    console.print(table)
    console.print()
    if "agreement" in columns:
        console.print(wording.AGREEMENT)
    if alone := models.get("resolution"):
        size = pixels(alone.resolution)
        console.print(f"Resolution is the original, unpruned, on inputs of {size} (--resolution).")
    if rows[-1].resolution:
        console.print(f"The model takes inputs of {pixels(rows[-1].resolution)}.")


def print_summary(console: Console, summary: Summary) -> None:
    """The closing table of a run, and what its figures are worth."""
    if summary.shortfall:
        console.print(f"\nShortfall: {summary.shortfall}", style="bold red")
    models = wording.shown_models(summary)
    print_figures(console, models, summary.metric, wording.shown_quality(summary))
    final, original = summary.final, summary.models["original"]
    if final.latency:
        times = " to ".join(milliseconds(each.latency) for each in (original, final))
        speed_up = wording.speed_up(final, original)
        console.print(f"Speed-up: {speed_up}, from {times} ({summary.runtime}).")
    if summary.drop:
        console.print(wording.drop(summary.drop))
    for sentence in wording.worth(summary):
        console.print(sentence)
    if len(summary.frozen) > 1:  # the layer that gives the output always is
        console.print(
            f"Layers whose outputs could not be pruned: {len(summary.frozen)} (see amc inspect)."
        )


def print_curve(console: Console, summaries: dict[str, Summary]) -> None:
    """A row for the model of each budget."""
    first = next(iter(summaries.values()))
    rows = {"original": first.models["original"]} | {k: s.final for k, s in summaries.items()}
    shown = [quality] if (quality := wording.shown_quality(first)) else []
    table = _table("", *(quality_name(first, q) for q in shown), "FLOPs", "params", "speed-up")
    for label, row in rows.items():
        speed_up = wording.speed_up(row, rows["original"])
        values = (quality_value(row, q) for q in shown)
        table.add_row(label, *values, count(row.flops), count(row.params), speed_up)
    console.print("", table, "")


def print_inspection(console: Console, inspection: Inspection) -> None:
    """The groups, the frozen layers by reason, and the floors."""
    table = _table("group", "channels", "fewest", "widths", "FLOPs", "traffic", "latency")
    for group in inspection.groups:
        numbers = (group.channels, group.fewest, group.widths)
        shares = (group.share, group.traffic_share, group.latency_share)
        table.add_row(group.name, *map(str, numbers), *map(percent, shares))
    if inspection.groups:
        console.print(table)
        console.print()

    for reason, names in wording.by_reason(inspection.frozen).items():
        console.print(f"Frozen: {reason}")
        console.print(", ".join(names), style="dim", end="\n\n")

    console.print(
        f"{count(inspection.flops)} FLOPs (multiply-accumulates), "
        f"{count(inspection.params)} parameters, {len(inspection.groups)} groups."
    )
    floors = {"params": inspection.params_floor, "flops": inspection.floor}
    if latency := inspection.latency:
        floors = {"latency": latency.floor} | floors
        console.print(f"{milliseconds(latency.seconds)} ({inspection.runtime}).")
    else:
        console.print(f"Not timed: {inspection.untimed}")
    if budgets := [f"--{kind} {floor:g}" for kind, floor in floors.items() if floor < 1]:
        console.print(f"Lowest reachable budgets: {', '.join(budgets)}")
    else:
        console.print("Nothing in this model can be pruned.")


def _table(label: str, *headers: str) -> Table:
    numbers = (Column(header, justify="right", overflow="fold") for header in headers)
    first = Column(label, overflow="fold")
    return Table(first, *numbers, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
