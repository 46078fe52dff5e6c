"""Run a command once, then kill it at random moments and resume it. Prints each result's hash.

python killing.py KILLS COMMAND ...

Each attempt is a fork of this process, which has already paid for the imports.
"""

import contextlib
import hashlib
import io
import json
import os
import random
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from amc.cli import main
from amc.result import Result
from amc.storage import run as runs
from amc.workflows import effort, latency
from amc.workflows.effort import make_plan


def attempt(argv, seconds=None, once_there_is=None):
    if not (child := os.fork()):
        os._exit(main(argv))
    if seconds is not None:
        while not any(map(Path.exists, once_there_is)):
            time.sleep(0.001)
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    return os.waitpid(child, 0)[1]


def digest(run):
    files = [path for path in sorted(run.rglob("*")) if path.stem in ("model", "episodes")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


if __name__ == "__main__":
    kills, verb, *options = sys.argv[1:]
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    runs.INTERVAL, runs.MAX_OVERHEAD = 0, 0.3
    latency.time_together = lambda runtime, forward, models, *_, **__: dict.fromkeys(models, 1.0)
    effort.make_plan = lambda *given: replace(make_plan(*given), recovery_steps=20)
    Result._report = lambda *_: None
    model = options[options.index("--model") :][:2]
    found, rng = [], random.Random(0)
    with contextlib.redirect_stdout(io.StringIO()):
        main([verb, *options, "--out", f"{verb}-warm"])
        start = time.monotonic()
        attempt([verb, *options, "--out", f"{verb}-whole"])
        length = time.monotonic() - start
        for i in range(int(kills)):
            run = Path(f"{verb}-{i}")
            begun = run / "unfinished/request.json", run / "manifest.json"
            attempt([verb, *options, "--out", str(run)], rng.random() * length, begun)
            had = sorted(path.stem.partition("_")[0] for path in run.glob("*/*.safetensors"))
            status = attempt([verb, "--resume", str(run), *model])
            found.append([status, digest(run), (run / "unfinished").exists(), had])
    print(json.dumps([digest(Path(f"{verb}-whole")), found]))
