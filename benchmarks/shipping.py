"""What ships: how well latency is predicted, and what int8 costs and saves.

    python benchmarks/shipping.py DATA RUN

DATA is as for accuracy.py, and RUN is its mobilenetv2-latency0.6-no-recover-0 (see KEEP_RUNS).
Each table goes to results/shipping.json as it finishes, and into docs/latency.md or docs/export.md.
Run nothing else beside this.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from tables import MODELS, PAGE, RESULTS, rewrite

import amc
from amc.cost.latency import Runtime, fit, probe_timings, time_together
from amc.cost.latency.probes import build
from amc.cost.latency.time_probes import interleave, open_session
from amc.cost.model import FlopsCost
from amc.data.resizing import resized
from amc.envs.adapters import resolve, task_of
from amc.exporting.writer import export
from amc.graph import trace
from amc.model.traced import trace_model

FILE = RESULTS / "shipping.json"
POLICIES = 10


def predictions() -> Iterator[Iterable[object]]:
    yield "Model", "Runtime", "Input", "Mean", "Worst", "By FLOPs alone"
    for name, runtime, sides in (
        ("mobilenetv2", Runtime(), (224, 160)),
        ("mobilenetv2", Runtime("torch"), (224,)),
        ("resnet18", Runtime(), (224,)),
    ):
        adapter, rng = resolve(name), np.random.default_rng(0)
        model, example, forward = adapter.build().eval(), adapter.example(None), adapter.forward
        original = trace_model(model, task_of(adapter), example, torch.device("cpu"))
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
            timings = probe_timings(runtime, original, forward)
        fitted, _ = fit(original.graph, runtime.batch, timings)
        for side in sides:
            graph = trace(model, forward, small := resized(example, (side, side)))
            legal = [fitted.widths(group) for group in graph.groups]
            policies = [[w[-1] for w in legal]]
            policies += [[rng.choice(w) for w in legal] for _ in range(POLICIES)]
            models = {str(i): (build(graph, model, p), small) for i, p in enumerate(policies)}
            timed = time_together(runtime, forward, models)
            seconds = np.array(list(timed.values()))
            costs = (cost(np.array(policies)) for cost in (fitted.cost(graph), FlopsCost(graph)))
            ours, flops = (abs(x[1:] / x[0] / (seconds[1:] / seconds[0]) - 1) for x in costs)
            errors = f"{ours.mean():.1%}", f"{ours.max():.1%}", f"{flops.mean():.1%}"
            yield MODELS[name], str(runtime).partition(",")[0], side, *errors


def int8(data: Path, run: Path) -> Iterator[Iterable[object]]:
    yield "MobileNetV2", "Size, MB", "Latency, ms", "Top-1", "Same top class as float32"
    adapter, files = resolve("mobilenetv2"), {}
    train, test = adapter.samples(data / "imagenet-train"), adapter.samples(data / "imagenet-val")
    for title, model in (("Original", adapter.build()), ("Pruned", amc.load(run))):
        with tempfile.TemporaryDirectory() as folder:
            example = adapter.example(train)
            written = export(model, adapter.forward, example, Path(folder), ["onnx"], True, train)
            for name, file in zip((title, f"{title}, int8"), written, strict=True):
                files[name] = file.bytes, open_session(file.path.read_bytes(), 1)
    calls = {name: partial(session.run, None) for name, (_, session) in files.items()}
    answers, labels = {name: [] for name in files}, []
    for image, label in test.batches(1):
        feed = {"input": image.contiguous().numpy()}
        labels.append(int(label))
        for name, call in calls.items():
            answers[name].append(call(feed)[0].argmax())
    seconds = interleave({name: partial(call, feed) for name, call in calls.items()})
    for name, found in answers.items():
        same = np.equal(found, answers[name.removesuffix(", int8")]).mean()
        figures = files[name][0] / 1e6, seconds[name] * 1e3, 100 * np.equal(found, labels).mean()
        yield name, *(f"{x:.1f}" for x in figures), f"{same:.0%}" * name.endswith("int8")


if __name__ == "__main__":
    tables = json.loads(FILE.read_text()) if FILE.exists() else {}
    for page, rows in (("latency", predictions()), ("export", int8(*map(Path, sys.argv[1:])))):
        tables[page] = tables.get(page) or [list(row) for row in rows]
        FILE.write_text(json.dumps(tables, indent=1) + "\n")
        rewrite(PAGE.with_name(f"{page}.md"), {"measured": tables[page]})
