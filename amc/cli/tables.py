"""What the commands print when they finish. Everything fits 80 columns."""

from collections import defaultdict
from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Column, Table

from amc.inspection import Inspection
from amc.summary import Figures, Summary


def print_figures(console: Console, models: dict[str, Figures], metric: str) -> None:
    """A row for each model, and a column for each figure that was measured."""
    rows = list(models.values())
    columns: dict[str, Callable[[Figures], str]] = {}
    if rows[-1].score is not None:
        columns[metric] = lambda row: _percent(row.score)
    elif rows[-1].agreement is not None:
        columns["agreement"] = lambda row: _percent(row.agreement)
    if "original" in models:
        columns["divergence"] = lambda row: f"{row.divergence:.3g}"
    columns["FLOPs"] = lambda row: _count(row.flops)
    if "original" in models:
        columns["kept"] = lambda row: _percent(row.flops / models["original"].flops)
    columns["thop"] = lambda row: _count(row.thop_flops)
    columns["params"] = lambda row: _count(row.params)

    table = _table("", *columns)
    for name, row in models.items():
        cells = (cell(row) for cell in columns.values())
        table.add_row(name, *cells, style="bold" if row is rows[-1] else None)
    console.print()
    console.print(table)
    console.print()
    if "agreement" in columns:
        console.print("Agreement is how often the top class is the original's; it is not accuracy.")


def print_summary(console: Console, summary: Summary) -> None:
    """The closing table of a run, and what its figures are worth."""
    print_figures(console, summary.models, summary.metric)
    count = f"{summary.samples:,}"
    if summary.measured_on == "synthetic":
        console.print(f"Measured on {count} synthetic images, so no accuracy is claimed.")
    elif summary.measured_on == "test":
        console.print(f"Measured on the {count} samples of --test-data.")
    else:
        console.print(
            f"Measured on {count} samples held out of the run's data. A model scores higher on "
            "images that it was trained on: --test-data takes unseen ones."
        )
    if "synthetic" in summary.counts:
        console.print("Pruned with synthetic images: a few hundred real ones (--data) do better.")
    if len(summary.frozen) > 1:  # the layer that gives the output always is
        console.print(
            f"Layers whose outputs could not be pruned: {len(summary.frozen)} (see amc inspect)."
        )


def print_inspection(console: Console, inspection: Inspection) -> None:
    """The groups, the frozen layers by reason, and the floor."""
    table = _table("group", "channels", "fewest", "widths", "FLOPs touched")
    for group in inspection.groups:
        numbers = (group.channels, group.fewest, group.widths)
        table.add_row(group.name, *map(str, numbers), _percent(group.share))
    if inspection.groups:
        console.print(table)
        console.print()

    layers = defaultdict(list)
    for layer, reason in inspection.frozen.items():
        layers[reason].append(layer)
    for reason, names in layers.items():
        console.print(f"Frozen: {reason}")
        console.print(", ".join(names), style="dim", end="\n\n")

    console.print(
        f"{_count(inspection.flops)} FLOPs (multiply-accumulates), "
        f"{_count(inspection.params)} parameters, {len(inspection.groups)} groups."
    )
    if inspection.floor < 1:
        console.print(f"Lowest reachable budget: --flops {inspection.floor:g}")
    else:
        console.print("Nothing in this model can be pruned.")


def _table(label: str, *headers: str) -> Table:
    numbers = (Column(header, justify="right", overflow="fold") for header in headers)
    first = Column(label, overflow="fold")
    return Table(first, *numbers, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _count(number: int | None) -> str:
    if number is None:
        return "-"
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.2f} {unit}"
    return str(number)
