"""Rewrite the tables of docs/results.md, each between its pair of comments, from results/."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs/results.md"
MEASURING = ("read test data", "curve", "measure", "time")
Row = dict[str, Any]
Runs = dict[tuple[str, str, str], list[Row]]

MODELS = {
    "mobilenetv2": "MobileNetV2",
    "resnet56": "ResNet-56",
    "resnet18": "ResNet-18",
    "mobilenetv3": "MobileNetV3-small",
    "resnet50": "ResNet-50",
    "vgg16": "VGG-16",
}
METHODS = {
    "defaults": "**AMC**",
    "no-recover": "**AMC**",
    "no-data": "AMC, no data",
    "magnitude": "Torch-Pruning, magnitude",
    "taylor": "Torch-Pruning, Taylor",
    "isomorphic": "Torch-Pruning, isomorphic",
    "fastnas": "FastNAS",
}
BUDGETS = {
    ("0.5", "defaults"): "`--flops 0.5`",
    ("0.5", "auto"): "`--flops 0.5 --resolution auto`",
    ("0.25", "defaults"): "`--flops 0.25`",
    ("0.25", "auto"): "`--flops 0.25 --resolution auto`",
    ("drop3", "defaults"): "`--max-drop 3`",
    ("latency0.6", "no-recover"): "`--latency 0.6 --no-recover`",
    ("0.57", "no-recover"): "`--flops 0.57 --no-recover`",
    ("0.6", "no-recover"): "`--flops 0.6 --no-recover`",
    ("0.3+0.5+0.7", "no-recover"): "`--flops 0.3 0.5 0.7 --no-recover`",
}


def top1(rows: list[Row], stage: str) -> str:
    """The mean over seeds, and their range."""
    scores = [100 * row["models"][stage]["score"] for row in rows if stage in row["models"]]
    if len(scores) < 2:
        return "".join(f"{score:.1f}" for score in scores)
    return f"{mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"


def machine() -> Row:
    """What a row keeps of where it ran. Asked in another process, to keep this one small."""
    ask = "import torch; print(torch.backends.cpu.get_cpu_capability())"
    return {"simd": subprocess.check_output([sys.executable, "-c", ask], text=True).strip()}


def clock(seconds: float, row: Row) -> str:
    """Times from the quicker kind of machine are marked."""
    return f"{seconds:.0f}" + "†" * (row.get("simd") == "AVX512")


def measuring(row: Row) -> float:
    return sum(row.get("phases", {}).get(phase, 0) for phase in MEASURING)


def seconds(rows: list[Row]) -> str:
    """Of the rows that went furthest, without the time spent on the figures themselves."""
    rows = [row for row in rows if "recovered" in row["models"]] or rows
    return clock(mean(row["seconds"] - measuring(row) for row in rows), rows[0])


def accuracy(runs: Runs) -> Iterator[Iterable[object]]:
    yield "Model, original top-1", "Method", "Seeds", "FLOPs", "Pruned", "Recovered", "Seconds"
    for case in list(MODELS)[:4]:
        for flops in ("0.5", "0.7"):
            found = {m: runs[case, flops, m] for m in METHODS if (case, flops, m) in runs}
            for i, (method, rows) in enumerate(found.items()):
                model = f"{MODELS[case]}, {top1(rows[:1], 'original')}" * (i == 0)
                kept = mean(
                    r["models"]["pruned"]["flops"] / r["models"]["original"]["flops"] for r in rows
                )
                scores = top1(rows, "pruned"), top1(rows, "recovered")
                yield model, METHODS[method], len(rows), f"{kept:.1%}", *scores, seconds(rows)


def agents(runs: Runs) -> Iterator[Iterable[object]]:
    yield "Agent", "Divergence by seed", "Mean", "Against `sensitivity`", "Top-1"
    sources = {"uniform": "defaults", "sensitivity": "defaults", "random": "random"}
    for agent, method in (sources | {"ddpg": "defaults", "ppo": "ppo", "td3": "td3"}).items():
        if rows := runs.get(("mobilenetv2", "0.5", method)):
            stage = agent if agent in rows[0]["models"] else "pruned"
            each = [row["models"][stage]["divergence"] for row in rows]
            change = mean(each) / mean(r["models"]["sensitivity"]["divergence"] for r in rows) - 1
            listed = ", ".join(f"{value:.3f}" for value in each)
            yield f"`{agent}`", listed, f"{mean(each):.3f}", f"{change:+.1%}", top1(rows, stage)


def paper(runs: Runs) -> Iterator[Iterable[object]]:
    yield "", "Original", "Uniform", "Searched"
    yield "He et al., before fine-tuning", 92.8, 87.4, 90.1
    for method, title in (("paper", "The paper's recipe here"), ("no-recover", "`--no-recover`")):
        if rows := runs.get(("resnet56", "0.5", method)):
            yield title, *(top1(rows, stage) for stage in ("original", "uniform", "pruned"))


def resources(runs: Runs) -> Iterator[Iterable[object]]:
    yield "Run", "Episodes", "Seconds", "Of which measuring", "Peak MB", "MB through the search"
    for case, method in [("mobilenetv2", "no-data"), *((case, "defaults") for case in MODELS)]:
        if rows := runs.get((case, "0.5", method)):
            row = max(rows, key=lambda row: row["seconds"])
            title = MODELS[case] + ", no data" * (method == "no-data")
            times = clock(row["seconds"], row), f"{measuring(row):.0f}"
            memory = row["peak_mb"], f"{row['search_mb'][0]} to {row['search_mb'][-1]}"
            yield title, row["counts"]["episodes"], *times, *memory


def limits(runs: Runs) -> Iterator[Iterable[object]]:
    yield "`--time-limit`", "Seconds taken", "Episodes", "Recovery steps", "Top-1", "Divergence"
    found = {int(key[2][6:]): rows for key, rows in runs.items() if key[2].startswith("limit-")}
    for limit, (row,) in sorted(found.items()):
        counts = (row["counts"].get(name, 0) for name in ("episodes", "recovery_steps"))
        divergence = f"{row['models']['recovered']['divergence']:.3f}"
        taken = clock(row["phases"]["total"], row)
        yield limit, taken, *counts, top1([row], "recovered"), divergence


def budgets(runs: Runs) -> Iterator[Iterable[object]]:
    yield "Options", "Input", "FLOPs", "Top-1", "Divergence", "Speed-up", "Checked", "Seconds"
    for (budget, method), options in BUDGETS.items():
        for row in runs.get(("mobilenetv2", budget, method), [])[:1]:
            if "curve" not in row:
                continue
            original, checked = row["models"]["original"], row.get("checked", {})
            check = [f"{1 / checked['time']:.2f}×"] if checked else []
            check += [f"{100 * checked['top1']:.1f}"] if "top1" in checked else []
            time = seconds([row])
            points = [(options, point, ", ".join(check), time) for point in row["curve"]["AMC"]]
            if method == "auto":
                points.append(("Resolution alone", row["models"]["resolution"], "", ""))
            for i, (title, point, *rest) in enumerate(points):
                speed_up = point["latency"] and f"{original['latency'] / point['latency']:.2f}×"
                yield (
                    title if i == 0 or method == "auto" else "",
                    (point["resolution"] or [224])[0],
                    f"{point['flops'] / original['flops']:.1%}",
                    f"{100 * point['score']:.1f}",
                    f"{point['divergence']:.3f}",
                    speed_up or "",
                    *(cell * (i == 0) for cell in rest),
                )


def speed(rates: Row) -> Iterator[Iterable[object]]:
    yield "", "Images a second", "Times plain PyTorch"
    titles = {
        "plain": "Plain PyTorch on the original (fp32, NCHW, batch 50)",
        "evaluator": "The evaluator on a candidate: slice, refit, recalibrate, run 512 images",
        "selection": "The same on 128 images",
        "episode": "The same on the 8 images of one episode",
        "onnxruntime": "ONNX Runtime on that candidate, already built (batch 8)",
    }
    for name, rate in rates.items():
        yield titles[name], rate, f"{rate / rates['plain']:.1f}"


def reward(found: Row) -> Iterator[Iterable[object]]:
    yield "Error", "With top-1, on 8, 32 and 128 images", "With divergence"
    for error, truths in found.items():
        yield f"`{error}`", *(", ".join(f"{r:.2f}" for r in t.values()) for t in truths.values())


def write_tables() -> None:
    def read(name: str) -> Row:
        path = RESULTS / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    runs: Runs = defaultdict(list)
    for name, row in read("accuracy").items():
        case, flops, method, _ = name.split("/")
        runs[case, flops, method].append(row)
    of_runs = accuracy, agents, paper, budgets, resources, limits
    tables = {table.__name__: table(runs) for table in of_runs}
    tables |= {table.__name__: table(read(table.__name__)) for table in (speed, reward)}
    rewrite(PAGE, tables)


def rewrite(page: Path, tables: Mapping[str, Iterable[Iterable[object]]]) -> None:
    """Put each table, whose first row is its head, after the comment that names it."""
    text = page.read_text(encoding="utf-8")
    for name, table in tables.items():
        head, *body = (f"| {' | '.join(map(str, cells))} |" for cells in table)
        lines = "\n".join([head, "|" + "---|" * (head.count("|") - 1), *body])
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        after = rest[rest.index("<!-- end -->") :]
        text = before + start + (lines if body else "Not measured.") + "\n" + after
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_tables()
