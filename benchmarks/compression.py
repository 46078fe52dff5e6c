"""File sizes and accuracy of `amc compress`.

    python benchmarks/compression.py DATA [PATTERN ...]

DATA holds mnist-train.npz, mnist-test.npz, cifar10-train.npz, cifar10-test.npz,
cifar10-resnet20.th, imagenet-train/ and imagenet-val/. Rows go to results/compression.json as they
finish, so a stopped run resumes. Patterns such as 'lenet5/*' pick rows; with --again they are run
even if they have a result. The tables in docs/compress.md are rewritten after each row.
The dense LeNet-5 is trained once, and kept under ~/.cache/amc-benchmarks.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tables import RESULTS, rewrite

import amc
from amc.envs.adapters import resolve
from amc.envs.adapters.families.builtin import BUILTINS, LeNet5
from amc.model.device import working

Row = dict[str, Any]
PAGE = Path(__file__).parent.parent / "docs/compress.md"
LENET = Path("~/.cache/amc-benchmarks/lenet5.safetensors").expanduser()
MODELS = {
    "lenet5": ("LeNet-5", "mnist-train.npz", "mnist-test.npz"),
    "resnet20": ("ResNet-20", "cifar10-train.npz", "cifar10-test.npz"),
    "resnet18": ("ResNet-18", "imagenet-train", "imagenet-val"),
}
SHORT = {"params": 3600, "quantize": "none", "epochs": 3}
ROWS: dict[str, dict[str, Any]] = {
    "lenet5/108x": {"params": 3600},
    "lenet5/216x": {"params": 1750},
    "lenet5/size": {"size": 0.005},
    "resnet18/10x": {"size": 0.1},
    "resnet18/20x": {"size": 0.05},
    "resnet20/ternary": {"quantize": "ternary"},
    "lenet5/binary": {"quantize": "binary", "epochs": 2},
    "resnet20/pattern": {"quantize": "pattern", "epochs": 2},
    "lenet5/short": SHORT,
    "lenet5/short-no-splice": SHORT | {"splice": False},
    "lenet5/short-threshold": SHORT | {"agent": "threshold"},
    "lenet5/short-ddpg": SHORT | {"agent": "ddpg"},
}


def train_lenet(data: Path) -> None:
    """The schedule of Caffe's MNIST example: 10,000 steps of SGD on 64 images."""
    adapter = resolve(LeNet5(), **BUILTINS["lenet5"][1])
    images, labels = adapter.samples(data / MODELS["lenet5"][1]).batch()
    with working(0, "cpu"), torch.enable_grad():
        model = LeNet5().to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
        order = torch.cat([torch.randperm(len(images)) for _ in range(11)])
        for step, batch in enumerate(order.split(64)[:10_000]):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + 1e-4 * step) ** -0.75
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch].long()).backward()
            optimizer.step()
    LENET.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: x.contiguous() for name, x in model.state_dict().items()}, LENET)


def measure(data: Path, name: str) -> Row:
    model = name.partition("/")[0]
    if model == "lenet5" and not LENET.exists():
        train_lenet(data)
    weights = {"lenet5": LENET, "resnet20": data / "cifar10-resnet20.th"}.get(model)
    train, test = (data / each for each in MODELS[model][1:])
    start = time.perf_counter()
    result = amc.compress(model, train, test_data=test, weights=weights, device="cpu", **ROWS[name])
    with tempfile.TemporaryDirectory() as folder:
        path = result.save(Path(folder, "model.amcz"))
        seconds, size, loaded = time.perf_counter() - start, path.stat().st_size, amc.load(path)
    torch.testing.assert_close(loaded.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    summary = result.summary
    return {
        "options": ROWS[name],
        "scores": [figures.score for figures in summary.models.values()],
        "divergence": summary.final.divergence,
        "bytes": size,
        "parameters": result.original_bytes // 4,
        "nonzero": sum(int(x.count_nonzero()) for x in loaded.parameters()),
        "kept": [kept for kept, _ in summary.widths.values()],
        "counts": summary.counts,
        "seconds": round(seconds),
        "phases": summary.seconds,
        "threads": torch.get_num_threads(),
    }


def table(rows: dict[str, Row]) -> Iterator[Iterable[object]]:
    yield "Model", "Options", "Top-1", "Loss", "Divergence", "Nonzero", "Bytes", "Minutes"
    for name, row in rows.items():
        before, after = (100 * score for score in row["scores"])
        words = (f"--no-{k}" if v is False else f"--{k} {v}" for k, v in row["options"].items())
        yield (
            f"{MODELS[name.partition('/')[0]][0]}, {before:.2f}",
            f"`{' '.join(words)}`",
            f"{after:.2f}",
            f"{before - after:.2f}",
            f"{row['divergence']:.3f}",
            f"{row['nonzero']:,} ({row['parameters'] / row['nonzero']:.1f}×)",
            f"{row['bytes']:,} ({4 * row['parameters'] / row['bytes']:.1f}×)",
            f"{row['seconds'] / 60:.1f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--again", action="store_true")
    args = parser.parse_args()
    path = RESULTS / "compression.json"

    def read() -> dict[str, Row]:
        return json.loads(path.read_text()) if path.exists() else {}

    for name in dict.fromkeys(n for p in args.patterns for n in ROWS if fnmatch(n, p)):
        if args.again or name not in read():
            print(name, row := measure(args.data, name), flush=True)
            path.write_text(json.dumps(read() | {name: row}, indent=1) + "\n")
        rows = read()
        short = {n: rows[n] for n in ROWS if n in rows and "epochs" in ROWS[n]}
        usual = {n: rows[n] for n in ROWS if n in rows and n not in short}
        rewrite(PAGE, {"defaults": table(usual), "short": table(short)})


if __name__ == "__main__":
    main()
