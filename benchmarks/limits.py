"""Try input at and past each stated limit, under a cap on memory and time (Linux).

Each case runs in a process of its own. Rows that results/limits.json has are not run again.
"""

import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from PIL import Image
from tables import RESULTS, rewrite
from torch import nn

import amc
from amc.envs.adapters import rebuild

CAP_BYTES, CAP_SECONDS = 10 * 10**9, 400
ROWS, PAGE = RESULTS / "limits.json", Path(__file__).parent.parent / "docs/limits.md"
MOBILENET = {"model": "mobilenetv2"}

Work = Callable[[], object]


def reading(folder: Path, count: int) -> Work:
    def work() -> None:
        samples = rebuild(MOBILENET, None, pretrained=False).samples(folder)
        assert samples is not None
        for _ in samples[:count].batches(8):
            pass

    return work


def image(side: int, folder: Path) -> Work:
    Image.new("L", (side, side), 99).save(folder / "large.jpg")
    return reading(folder, 1)


def million(count: int, folder: Path) -> Work:
    for name in map(str, range(1000)):
        if not (first := folder / name / "0.jpg").exists():
            first.parent.mkdir()
            Image.effect_noise((64, 64), 20).save(first)
            for i in range(1, 1000):
                os.link(first, f"{first.parent}/{i}.jpg")
    return reading(folder, count)


def pruning(model: nn.Module, data: object = None, **options: float) -> Work:
    return lambda: amc.prune(model, data, agent="uniform", recover=False, device="cpu", **options)


def large_input(side: int, _: Path) -> Work:
    layers = nn.Conv2d(1, 16, 8, 64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    data = torch.randn(1, 1, side, side).expand(64, -1, -1, -1)
    return pruning(nn.Sequential(*layers, nn.Linear(16, 4)), data, input_size=(1, side, side))


def large_activations(_: Path) -> Work:
    return pruning(rebuild(MOBILENET, None, pretrained=False).build(), input_size=2048)


def wide(channels: int, _: Path) -> Work:
    model = nn.Sequential(nn.Linear(8, channels), nn.ReLU(), nn.Linear(channels, 4))
    return pruning(model, torch.randn(64, 8))


def deep(operators: int, _: Path) -> Work:
    kinds = partial(nn.Conv2d, 8, 8, 1), partial(nn.BatchNorm2d, 8), nn.ReLU
    model = nn.Sequential(*(kinds[i % 3]() for i in range(operators - 1)))  # one copies the input
    return pruning(model, torch.randn(64, 8, 2, 2), flops=0.001)


CASES: dict[str, Callable[[Path], Work]] = {
    "Read a grey JPEG of 13,377×13,377": partial(image, 13_377),
    "The same, 13,378×13,378": partial(image, 13_378),
    "Open a folder of a million images": partial(million, 0),
    "Then read 2,000 of them": partial(million, 2000),
    "Or 4,000": partial(million, 4000),
    "Prune one strided convolution on inputs of 1×4096×4096": partial(large_input, 4096),
    "The same, 1×4097×4097": partial(large_input, 4097),
    "Prune MobileNetV2 at 2048×2048": large_activations,
    "Prune a hidden layer of 32,768 channels": partial(wide, 32_768),
    "The same, 32,769": partial(wide, 32_769),
    "Ask a chain of 5,000 operators for a budget below its floor": partial(deep, 5000),
    "Prune one of 5,001": partial(deep, 5001),
}


def attempt(case: str, folder: Path) -> list[object]:
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    torch.manual_seed(0)
    work, outcome = CASES[case](folder), "done"
    start = time.monotonic()
    try:
        with torch.no_grad():
            work()
    except amc.AmcError as error:
        print(error)
        outcome = "refused"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [outcome, round(time.monotonic() - start, 1), round(peak * 1024 / 1e6)]


def main() -> None:
    rows = json.loads(ROWS.read_text()) if ROWS.exists() else {}
    for name in ("amc.workflows.prune", "timm"):  # before the fork, and so outside the timings
        import_module(name)
    with tempfile.TemporaryDirectory() as scratch:
        for case in (case for case in CASES if case not in rows):
            folder = Path(scratch, getattr(CASES[case], "func", CASES[case]).__name__)
            folder.mkdir(exist_ok=True)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                rows[case] = pool.apply_async(attempt, (case, folder)).get(CAP_SECONDS)
            print(case, rows[case], flush=True)
            ROWS.write_text(json.dumps(rows, indent=1, ensure_ascii=False) + "\n")
    head = ["Input", "Outcome", "Seconds", "Peak MB"]
    rewrite(PAGE, {"tried": [head, *([case, *rows[case]] for case in CASES)]})


if __name__ == "__main__":
    main()
