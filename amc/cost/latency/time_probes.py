"""Time the ONNX files beside this script, and fill in timings.csv.

    python time_probes.py

It is copied into every folder of probes, so it imports only numpy and onnxruntime.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import

import numpy as np
import onnxruntime

MANIFEST, SHEET = "probes.json", "timings.csv"
FEWEST_ROUNDS, MOST_ROUNDS = 5, 31
SECONDS_A_CALL = 0.75
"""Rounds beyond the fewest are run until each call has had this long, on average."""


def interleave(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The seconds that each call takes.

    The calls take turns, and are compared within each round, so a machine whose speed drifts
    changes no ratio. Medians over the rounds leave out what else it did.
    """
    for call in calls.values():
        call()
    rounds: list[list[float]] = []
    deadline = perf_counter() + SECONDS_A_CALL * len(calls)
    while len(rounds) < (MOST_ROUNDS if perf_counter() < deadline else FEWEST_ROUNDS):
        rounds.append([_turn(call) for call in calls.values()])
    logs = np.log(np.maximum(rounds, 1e-9))
    pace = np.median(logs - np.median(logs, 0), 1, keepdims=True)
    seconds = np.exp(np.median(logs - pace, 0) + np.quantile(pace, 0.25))
    return {name: float(seconds[i]) for i, name in enumerate(calls)}


def _turn(call: Callable[[], object]) -> float:
    """The best of three, since the first finds another model in the caches. Slow calls run once."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.1:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return min(times)


def open_session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised as well
    # Or one model's idle threads would spin through the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def sheet(milliseconds: Mapping[str, str]) -> str:
    return "file,milliseconds\n" + "".join(f"{file},{ms}\n" for file, ms in milliseconds.items())


def _made_up(session: onnxruntime.InferenceSession) -> dict[str, np.ndarray]:
    """Noise for floats, and zeros for integers, which may be indices."""
    rng, inputs = np.random.default_rng(0), {}
    for node in session.get_inputs():
        kind = node.type.removeprefix("tensor(").removesuffix(")")
        inputs[node.name] = (
            rng.standard_normal(node.shape, np.float32)
            if kind == "float"
            else np.zeros(node.shape, kind)
        )
    return inputs


def main(folder: Path) -> None:
    manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    files, target = manifest["files"], folder / SHEET
    blank = sheet(dict.fromkeys(files, "")).encode()
    if target.exists() and target.read_bytes().split() != blank.split():
        sys.exit(f"{target} is already filled in: delete it to time the probes again")
    calls = {}
    for file in files:
        session = open_session((folder / file).read_bytes(), manifest["threads"])
        calls[file] = partial(session.run, None, _made_up(session))
    text = sheet({file: f"{seconds * 1e3:.4f}" for file, seconds in interleave(calls).items()})
    print(text, end="")
    target.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(__file__).parent)
