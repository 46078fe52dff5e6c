"""Accuracy, time and memory of AMC and its peers, on the same weights, data and budgets.

    python benchmarks/accuracy.py DATA [PATTERN ...]

DATA holds imagenet-train/, imagenet-val/, cifar10-train.npz, cifar10-test.npz and
cifar10-resnet56.th. Rows go to results/accuracy.json as they finish, so a stopped run resumes.
Patterns such as 'mobilenetv2/*' pick rows; with --again they are run even if they have a result.
The tables in docs/results.md are rewritten after each row. Run nothing else beside this.
With KEEP_RUNS set to a folder, the runs are copied there.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
from tables import RESULTS, machine, write_tables

Row = dict[str, Any]
HERE = Path(__file__).parent
IMAGENET = "--input-size 224 --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225"


@dataclass(frozen=True)
class Case:
    model: str
    train: str = "imagenet-train"
    test: str | None = "imagenet-val"
    weights: str | None = None
    preprocessing: str = ""


CASES = {
    "mobilenetv2": Case("mobilenetv2"),
    "resnet56": Case("resnet56", "cifar10-train.npz", "cifar10-test.npz", "cifar10-resnet56.th"),
    "resnet18": Case("resnet18"),
    "mobilenetv3": Case("timm:mobilenetv3_small_100.lamb_in1k"),
    "resnet50": Case("timm:resnet50.a1_in1k", test=None),
    "vgg16": Case(f"{HERE / 'large.py'}:vgg16", test=None, preprocessing=IMAGENET),
}
OPTIONS = {
    "defaults": [],
    "no-data": [],
    "no-recover": ["--no-recover"],
    **{agent: ["--no-recover", "--agent", agent] for agent in ("random", "ppo", "td3")},
    "paper": ["--no-recover", "--cold-start", "--ranking", "magnitude", "--error", "top1"],
    "auto": ["--resolution", "auto"],
    **{f"limit-{seconds}": ["--time-limit", str(seconds)] for seconds in (130, 200)},
}
BUDGETS = {"latency0.6": ["--latency", "0.6"], "drop3": ["--max-drop", "3"]}
"""Any other is of FLOPs; several are joined by +."""
UNTIMED = ("random", "ppo", "td3", "paper")
"""No table gives these rows' time, so they may share the machine."""
SHORTFALL = 3
"""The exit status of a run that was saved but missed what was asked. It is still a result."""
PEERS = ("magnitude", "taylor", "isomorphic")


def names() -> Iterator[str]:
    """case/budget/method/seed. A peer comes after the run whose recovery time it is given."""
    for method in ("defaults", "random", *PEERS, "fastnas"):
        yield from (f"mobilenetv2/0.5/{method}/{seed}" for seed in range(3))
    for method in ("no-data", "ppo", "td3", "limit-130", "limit-200"):
        yield f"mobilenetv2/0.5/{method}/0"
    yield from (f"mobilenetv2/0.7/{method}/0" for method in ("defaults", *PEERS))
    for case in ("resnet56", "resnet18", "mobilenetv3"):
        yield from (f"{case}/0.5/{method}/0" for method in ("no-recover", *PEERS))
    yield from ("resnet56/0.5/paper/0", "resnet50/0.5/defaults/0", "vgg16/0.5/defaults/0")
    for budget in ("latency0.6", "0.57", "0.6", "0.3+0.5+0.7"):
        yield f"mobilenetv2/{budget}/no-recover/0"
    for run in ("drop3/defaults", "0.5/auto", "0.25/auto", "0.25/defaults"):
        yield f"mobilenetv2/{run}/0"


def ours(data: Path, case: Case, budget: str, method: str, seed: str) -> Row:
    """The command as a user types it, timed from outside."""
    command = [sys.executable, "-m", "amc.train", "--model", case.model]
    command += BUDGETS.get(budget, ["--flops", *budget.split("+")])
    command += ["--seed", seed, "--device", "cpu", *OPTIONS[method], *case.preprocessing.split()]
    command += ["--weights", str(data / case.weights)] if case.weights else []
    command += [] if method == "no-data" else ["--data", str(data / case.train)]
    if case.test:
        command += ["--test-data", str(data / case.test)]
    with tempfile.TemporaryDirectory() as folder:
        start, searching = time.perf_counter(), []
        child = subprocess.Popen([*command, "--out", folder], stdout=subprocess.PIPE, text=True)
        for line in child.stdout or ():
            print(line, end="", flush=True)
            if line.startswith("search:"):
                searching.append(psutil.Process(child.pid).memory_info().rss >> 20)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if os.waitstatus_to_exitcode(status) not in (0, SHORTFALL):
            raise SystemExit(f"failed: {command}")
        runs = sorted(file.parent for file in Path(folder).rglob("results.json"))
        summary = json.loads((runs[-1] / "results.json").read_text())
        found = {key: summary[key] for key in ("models", "counts", "samples")}
        found |= {key: summary[key] for key in ("drop", "curve", "shortfall") if summary.get(key)}
        if budget in ("latency0.6", "0.57", "0.6") or method == "auto":
            found["checked"] = check(runs[-1], data / case.test)
        if kept := os.environ.get("KEEP_RUNS"):
            shutil.copytree(
                folder,
                Path(kept, f"{Path(case.model).name}-{budget}-{method}-{seed}"),
                dirs_exist_ok=True,
            )
    peak = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    if method in UNTIMED:
        return found
    timing = {"seconds": round(seconds, 1), "phases": summary["seconds"]}
    return found | timing | {"peak_mb": peak, "search_mb": searching}


def peer(*given: Any) -> Row:
    from peer_rows import peer_row

    return peer_row(*given)


def check(run: Path, test: Path) -> Row:
    printed = subprocess.check_output([sys.executable, HERE / "independent.py", run, test])
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--again", action="store_true")
    args = parser.parse_args()
    path = RESULTS / "accuracy.json"

    def read() -> dict[str, Row]:
        return json.loads(path.read_text()) if path.exists() else {}

    for name in dict.fromkeys(n for p in args.patterns for n in names() if fnmatch(n, p)):
        if name in (rows := read()) and not args.again:
            continue
        print(name, flush=True)
        case, flops, method, seed = name.split("/")
        if method in OPTIONS:
            row = ours(args.data, CASES[case], flops, method, seed)
        else:
            twins = [r for n, r in rows.items() if n.startswith(f"{case}/{flops}/defaults/")]
            recovery = max((twin["phases"]["recover"] for twin in twins), default=0)
            recovery *= seed == "0"  # the other seeds only prune
            given = args.data, CASES[case], float(flops), method, int(seed), recovery
            # A child's peak memory starts from its parent's, so this process must stay small.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                row = pool.submit(peer, *given).result()
        row |= machine()
        path.write_text(json.dumps(read() | {name: row}, indent=1, sort_keys=True) + "\n")
        write_tables()


if __name__ == "__main__":
    main()
