"""Fine-tuning, its speed in two processes, and how time and memory grow with the job.

    python benchmarks/long_runs.py DATA RUNS [PATTERN ...]

DATA is as for accuracy.py. RUNS keeps the runs that are fine-tuned, which are made if they are
missing. Rows go to results/long_runs.json as they finish, and the tables in docs/finetune.md are
rewritten. Run nothing else beside this.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from accuracy import CASES, OPTIONS
from tables import MODELS, RESULTS, clock, machine, rewrite

Row = dict[str, Any]
FILE, PAGE = RESULTS / "long_runs.json", Path(__file__).parent.parent / "docs/finetune.md"
STARTS = {"mobilenetv2": "defaults", "resnet56": "no-recover"}
EPOCHS = {"team": 0.6, "longer": 2}
NAMES = [
    *(f"finetune/{case}" for case in STARTS),
    *(f"{length}/{processes}" for length in EPOCHS for processes in (1, 2)),
    *(f"{what}/{factor}" for what in ("data", "episodes", "streaming") for factor in (1, 10)),
]


def amc(*words: object, threads: int | None = None, processes: int = 1) -> Row:
    """A command's results, with its time and memory as seen from outside."""
    launcher = f"-m torch.distributed.run --nproc-per-node {processes}".split() * (processes > 1)
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, "-m", "amc", *map(str, words), "--device", "cpu"]
        start = time.perf_counter()
        child = subprocess.Popen([*command, "--out", folder], env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"failed: {command}")
        summary = json.loads(Path(folder, "results.json").read_text())
    return {
        **{key: summary[key] for key in ("models", "counts")},
        "phases": summary["seconds"],
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10),
    }


def start_of(name: str, data: Path, runs: Path) -> list[object]:
    """The arguments that fine-tune this case."""
    case, run = CASES[name], runs / f"{name}-0.5-{STARTS[name]}-0"
    given = [
        "--data",
        data / case.train,
        *(["--weights", data / case.weights] if case.weights else []),
    ]
    if not run.exists():
        train = ["--model", case.model, *OPTIONS[STARTS[name]], *given, "--out", run]
        subprocess.run([sys.executable, "-m", "amc.train", *map(str, train)], check=True)
    return ["finetune", run, *given]


def measure(name: str, data: Path, runs: Path) -> Row:
    kind, which = name.split("/")
    if kind == "finetune":
        test = data / str(CASES[which].test)
        return amc(*start_of(which, data, runs), "--test-data", test, "--time-limit", "20m")
    if kind in EPOCHS:
        options = "--epochs", EPOCHS[kind], "--batch-size", 32
        return amc(*start_of("mobilenetv2", data, runs), *options, threads=1, processes=int(which))
    if kind == "episodes":
        given = "--weights", data / "cifar10-resnet20.th", "--data", data / "cifar10-train.npz"
        options = "--episodes", 208 * int(which), "--no-recover"
        return amc("train", "--model", "resnet20", *given, *options, threads=1)
    with tempfile.TemporaryDirectory() as folder:  # each image again, under other names
        for file in (data / "imagenet-train").glob("*/*"):
            Path(folder, file.parent.name).mkdir()
            for copy in range(int(which)):
                Path(folder, file.parent.name, f"{copy}{file.name}").symlink_to(file.absolute())
        if kind == "data":
            options = "--episodes", 4 * int(which), "--no-recover"
            return amc("train", "--model", "mobilenetv2", "--data", folder, *options, threads=1)
        start = start_of("mobilenetv2", data, runs)[:2]
        return amc(*start, "--data", folder, "--epochs", 0.25, threads=1)


def accuracy(rows: dict[str, Row]) -> Iterator[list[object]]:
    yield [
        "Run",
        "Original",
        "Before",
        "After",
        "Divergence",
        "Cores",
        "Epochs",
        "Seconds",
        "Peak MB",
    ]
    for case, start in STARTS.items():
        if row := rows.get(f"finetune/{case}"):
            models, counts = row["models"], row["counts"]
            yield [
                f"{MODELS[case]}, `{' '.join(['--flops 0.5', *OPTIONS[start]])}`",
                *(f"{100 * models[x]['score']:.2f}" for x in ("original", "pruned", "finetuned")),
                " to ".join(f"{models[x]['divergence']:.3f}" for x in ("pruned", "finetuned")),
                round(row["cpu_seconds"] / row["seconds"]),
                f"{counts['steps'] * counts['batch'] / counts['training']:.0f}",
                clock(row["seconds"], row),
                row["peak_mb"],
            ]


def growth(rows: dict[str, Row]) -> Iterator[list[object]]:
    yield ["Job", "CPU seconds", "Peak MB", "Memory"]
    titles = {
        "data": "`train` MobileNetV2: 1,000 to 10,000 images, 4 to 40 episodes",
        "episodes": "`train` ResNet-20: 208 (its default) to 2,080 episodes",
        "streaming": "`finetune --epochs 0.25` MobileNetV2: 1,000 to 10,000 images",
    }
    for kind, title in titles.items():
        if (small := rows.get(f"{kind}/1")) and (large := rows.get(f"{kind}/10")):
            pairs = (f"{small[key]:.0f} to {large[key]:.0f}" for key in ("cpu_seconds", "peak_mb"))
            yield [title, *pairs, f"{large['peak_mb'] / small['peak_mb']:.2f}×"]


def two_processes(rows: dict[str, Row]) -> Iterator[list[object]]:
    yield ["Seconds a step, one process", "Two processes", "Serial share", "At most, with 8"]

    def step(processes: int) -> float:
        """From the difference of two runs, which score the held-out samples equally often."""
        short, long = (rows[f"{length}/{processes}"] for length in EPOCHS)
        seconds = long["phases"]["finetune"] - short["phases"]["finetune"]
        return seconds / (long["counts"]["steps"] - short["counts"]["steps"])

    if all(f"{length}/{processes}" in rows for length in EPOCHS for processes in (1, 2)):
        one, two = step(1), step(2)
        serial = 2 * two / one - 1
        yield [
            f"{one:.2f}",
            f"{two:.2f}",
            f"{serial:.0%}",
            f"{1 / (serial + (1 - serial) / 8):.1f}×",
        ]


def main(data: str, runs: str, *patterns: str) -> None:
    def read() -> dict[str, Row]:
        return json.loads(FILE.read_text()) if FILE.exists() else {}

    for name in NAMES:
        if name not in read() and any(fnmatch(name, pattern) for pattern in patterns or "*"):
            row = measure(name, Path(data), Path(runs)) | machine()
            FILE.write_text(json.dumps(read() | {name: row}, indent=1, sort_keys=True) + "\n")
    rewrite(PAGE, {table.__name__: table(read()) for table in (accuracy, two_processes, growth)})


if __name__ == "__main__":
    main(*sys.argv[1:])
