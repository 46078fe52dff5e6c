"""What Ray workers can shorten, and what two of them do.

    python benchmarks/scaling.py DATA

DATA holds cifar10-train.npz and cifar10-resnet20.th. Rows go to results/scaling.json as they
finish, so a stopped run resumes. The tables in docs/cluster.md are then rewritten, the serial
shares from the phases in results/accuracy.json. Run nothing else beside this.
"""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from tables import MEASURING, MODELS, RESULTS, rewrite

Row = dict[str, Any]
FILE, PAGE = RESULTS / "scaling.json", Path(__file__).parent.parent / "docs/cluster.md"
SHARED = ("calibrate", "probe", "select")
"""And the search, where an episode has several chunks."""
FULL_RUNS = ("mobilenetv2/0.5/defaults/0", "resnet50/0.5/defaults/0")
CREWS = {
    "One process, one thread": (1, 1),
    "One thread and two workers": (1, 2),
    "One process, two threads": (2, 1),
}


def measure(data: Path, threads: int, workers: int) -> Row:
    import torch

    import amc

    torch.set_num_threads(threads)
    result = amc.prune(
        "resnet20",
        data / "cifar10-train.npz",
        weights=data / "cifar10-resnet20.th",
        flops=0.5,
        episodes=20,
        error="top1",
        recover=False,
        device="cpu",
        workers=workers,
    )
    return {"phases": result.summary.seconds, "widths": [len(x) for x in result.kept.values()]}


def amdahl(name: str, phases: dict[str, float], shared: tuple[str, ...]) -> list[str]:
    total = phases["total"] - sum(phases.get(phase, 0) for phase in ("recover", *MEASURING))
    serial = 1 - sum(phases[phase] for phase in shared) / total
    gains = (1 / (serial + (1 - serial) / workers) for workers in (2, 8, float("inf")))
    return [name, f"{total:.0f}", f"{serial:.0%}", *(f"{gain:.2f}×" for gain in gains)]


def shares(rows: dict[str, Row]) -> Iterator[list[str]]:
    yield ["Run", "Seconds", "Serial share", "2 workers", "8 workers", "Any number"]
    accuracy = json.loads((RESULTS / "accuracy.json").read_text())
    for run in FULL_RUNS:
        yield amdahl(f"{MODELS[run.partition('/')[0]]}, defaults", accuracy[run]["phases"], SHARED)
    alone = rows[next(iter(CREWS))]["phases"]
    yield amdahl("ResNet-20, `--error top1`, 20 episodes", alone, (*SHARED, "search"))


def timings(rows: dict[str, Row]) -> Iterator[list[str]]:
    phases, first = ("calibrate", "probe", "search", "select", "total"), rows[next(iter(CREWS))]
    yield ["", *map(str.capitalize, phases), "Widths"]
    for name in CREWS:
        seconds = (f"{rows[name]['phases'][phase]:.1f}" for phase in phases)
        yield [name, *seconds, "same" if rows[name]["widths"] == first["widths"] else "differ"]


def main(data: Path) -> None:
    rows = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name, crew in CREWS.items():
        if name not in rows:
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                rows[name] = fresh.submit(measure, data, *crew).result()
            print(name, rows[name], flush=True)
            FILE.write_text(json.dumps(rows, indent=1) + "\n")
    rewrite(PAGE, {"shares": shares(rows), "timings": timings(rows)})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
