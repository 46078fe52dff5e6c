"""The time of every verb, through the command line, the Python API and the env.

    python benchmarks/interfaces.py DATA WORK [PATTERN ...]

DATA is as for accuracy.py. WORK keeps the tutorial's project and the runs that later rows open.
Rows go to results/interfaces.json as they finish, so a stopped run resumes; rows that match a
pattern, such as 'small/*', are run again. Run nothing else beside this.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tables import PAGE, RESULTS, rewrite

FILE = RESULTS / "interfaces.json"
SHAPES = Path(__file__).resolve().parent.parent / "examples/shapes.py"
EPISODES = 20
FUNCTIONS = {"train": "prune", "finetune": "finetune", "compress": "compress", "export": "export"}
SCRIPT = """
import runpy, time, torch
options = {options!r}
net = runpy.run_path({shapes!r})["Net"]() if "shapes.pt" in options.values() else None
start = time.perf_counter()
import amc, gymnasium
{code}
print(time.perf_counter() - start)
"""
ENV = f"""
env = gymnasium.make("amc:amc/ChannelPruning-v0", **options)
print(time.perf_counter() - start)
start = time.perf_counter()
for seed in range({EPISODES}):
    env.reset(seed=seed)
    while not env.step(env.action_space.sample())[2]:
        pass
"""


def jobs(case: str, data: Path) -> dict[str, dict[str, Any]]:
    """Each verb's options. `train` comes before the verbs that open its run."""
    if case == "small":
        named = {"model": f"{SHAPES}:Net", "input_size": 32}
        images, test = "shapes", "shapes"
        run = {"run": case, "model": named["model"], "weights": "shapes.pt"}
        model = named | {"weights": "shapes.pt", "mean": [0.5], "std": [0.25]}
        short: dict[str, Any] = {"finetune": 5, "compress": 5, "size": "20KB"}
        train: dict[str, Any] = {"test_data": test}
    else:
        model = named = {"model": "timm:efficientnet_b0.ra_in1k"}
        images, test = str(data / "imagenet-train"), str(data / "imagenet-val")
        run = {"run": case}
        train = {"episodes": EPISODES, "recover": False}
        short = {"finetune": 0.25, "compress": 0, "size": 0.15}
    given = run | {"data": images}
    return {
        "inspect": named,
        "probes": named | {"out": "probes"},
        "train": model | {"data": images, "out": "pruned"} | train,
        "eval": run | {"data": test},
        "export": given | {"out": "exported", "int8": True},
        "finetune": given | {"out": "tuned", "epochs": short["finetune"]},
        "compress": given | {"out": "a.amcz", "epochs": short["compress"], "size": short["size"]},
        "load": run,
        "env": model | {"data": images},
    }


def names() -> Iterator[str]:
    for case in ("small", "large"):
        for verb in jobs(case, Path()):
            yield from [f"{case}/{verb}/cli"] * (verb not in ("load", "env"))
            yield from [f"{case}/{verb}/python"] * (verb in (*FUNCTIONS, "load", "env"))


def words(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from [f"--{flag}"] * (name != "run")
            yield from map(str, value if isinstance(value, list) else [value])


def code(verb: str) -> str:
    if verb in ("load", "env"):
        return ENV if verb == "env" else "amc.load(options['run'], model=net)"
    first = "" if verb == "train" else "options.pop('run'), "
    if verb == "compress":
        return "out = options.pop('out')\namc.compress(options.pop('run'), **options).save(out)"
    return f"amc.{FUNCTIONS[verb]}({first}**options)"


def measure(name: str, data: Path, work: Path) -> list[float]:
    """A command from outside, or a call from after the user's imports. No timings are cached."""
    case, verb, interface = name.split("/")
    options = jobs(case, data)[verb]
    with tempfile.TemporaryDirectory() as folder:
        if "out" in options:
            options["out"] = f"{folder}/{options['out']}"
        command = ["-m", "amc", verb, *words(options)]
        if interface == "python":
            command = ["-c", SCRIPT.format(options=options, shapes=str(SHAPES), code=code(verb))]
        hub = os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")
        environment = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": str(hub)}
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, *command], cwd=work, env=environment)
        seconds = [time.perf_counter() - start]
        if verb == "train":
            shutil.copytree(options["out"], work / case, dirs_exist_ok=True)
    return [round(float(x), 2) for x in (printed.split() if interface == "python" else seconds)]


def table(rows: dict[str, list[float]]) -> Iterator[Iterable[object]]:
    def cells(verb: str, index: int = 0) -> Iterator[str]:
        for case in ("small", "large"):
            for interface in ("cli", "python"):
                found = rows.get(f"{case}/{verb}/{interface}")
                yield f"{found[index]:.1f}" if found else ""

    yield "Seconds", "Small: command", "Python", "Large: command", "Python"
    for verb in jobs("small", Path()):
        yield "`gymnasium.make`" if verb == "env" else f"`{verb}`", *cells(verb)
    yield f"{EPISODES} random episodes", *cells("env", 1)


def main(data: Path, work: Path, patterns: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    if not (work / "shapes.pt").exists():
        subprocess.run([sys.executable, SHAPES], cwd=work, check=True)
    rows = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in names():
        if any(fnmatch(name, p) for p in patterns) if patterns else name not in rows:
            rows[name] = measure(name, data, work)
            print(name, rows[name], flush=True)
            FILE.write_text(json.dumps(rows, indent=1) + "\n")
            rewrite(PAGE, {"interfaces": table(rows)})


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
