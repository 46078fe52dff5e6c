"""What a second worker does to the default MobileNetV2 run, phase by phase.

    python benchmarks/scaling.py DATA

DATA holds imagenet-train/ and imagenet-val/. Rows go to results/scaling.json as they finish, so a
stopped run resumes. The tables in docs/cluster.md are then rewritten. Run nothing else beside this.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tables import RESULTS, machine, rewrite

from amc.workflows.evaluate import evaluate

Row = dict[str, Any]
FILE, PAGE = RESULTS / "scaling.json", Path(__file__).parent.parent / "docs/cluster.md"
PHASES = {
    "Calibration and ranking": ("calibrate", "rank"),
    "Probing and search": ("probe", "search"),
    "Selection": ("select", "confirm"),
    "Building": ("build", "curve"),
    "Recovery": ("recover",),
    "Measuring and timing": ("measure", "time"),
}


def measure(data: Path, workers: int) -> Row:
    """The command is timed from outside, and its model is scored afterwards."""
    command = [sys.executable, "-m", "amc.train", "--model", "mobilenetv2", "--flops", "0.5"]
    command += ["--data", str(data / "imagenet-train"), "--device", "cpu", f"--workers={workers}"]
    threads = {"OMP_NUM_THREADS": str(workers)}  # the workers share them
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run([*command, "--out", folder], env=os.environ | threads, check=True)
        seconds = time.perf_counter() - start
        phases = json.loads(Path(folder, "results.json").read_text())["seconds"]
        scored = evaluate(Path(folder), data / "imagenet-val").models["pruned"]
    quality = {"score": scored.score, "divergence": scored.divergence}
    return {"seconds": round(seconds, 1), "phases": phases} | quality | machine()


def serial_share(one: float, two: float) -> float:
    """By Amdahl's law, from the seconds of one worker and of two."""
    return min(max(2 * two / one - 1, 0), 1)


def timings(one: Row, two: Row) -> Iterator[list[str]]:
    yield ["", "One worker", "Two workers", "Speed-up", "Serial share"]
    rows = {
        name: [sum(row["phases"].get(phase, 0) for phase in phases) for row in (one, two)]
        for name, phases in PHASES.items()
    }
    whole = [one["seconds"], two["seconds"]]
    rows["Imports, tracing, reading, saving"] = [
        seconds - sum(row[i] for row in rows.values()) for i, seconds in enumerate(whole)
    ]
    for name, (a, b) in (rows | {"**The whole command**": whole}).items():
        yield [name, f"{a:.0f} s", f"{b:.0f} s", f"{a / b:.2f}×", f"{serial_share(a, b):.0%}"]
    yield ["Top-1", *(f"{100 * row['score']:.1f}" for row in (one, two)), "", ""]
    yield ["Divergence", *(f"{row['divergence']:.3f}" for row in (one, two)), "", ""]


def bounds(one: Row, two: Row) -> Iterator[list[str]]:
    serial, counts = serial_share(one["seconds"], two["seconds"]), (8, 64)
    yield ["Workers", *map(str, counts)]
    yield ["Speed-up, at most", *(f"{1 / (serial + (1 - serial) / n):.1f}×" for n in counts)]


def main(data: Path) -> None:
    rows = json.loads(FILE.read_text()) if FILE.exists() else {}
    for workers in ("2", "1"):
        if workers not in rows:
            rows[workers] = measure(data, int(workers))
            FILE.write_text(json.dumps(rows, indent=1, sort_keys=True) + "\n")
    both = rows["1"], rows["2"]
    rewrite(PAGE, {"timings": timings(*both), "bounds": bounds(*both)})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
