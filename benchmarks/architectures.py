"""Prune many architectures end to end, check each result, and try Torch-Pruning on the same.

    python benchmarks/architectures.py [--shard 1/2] [NAME ...]

Rows go to results/architectures.json as they finish, so a stopped sweep resumes and shards can run
side by side. Naming rows runs them again. The table is written to docs/architectures.md.
"""

import argparse
import copy
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from filelock import FileLock
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import amc
from amc.cost.model import FlopsCost
from amc.errors import AmcError
from amc.graph import trace

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
from support.networks import NETWORKS  # noqa: E402
from support.oracle import discrepancy, fit_statistics, random_keep, randomize  # noqa: E402

RESULTS = ROOT / "benchmarks/results/architectures.json"
TABLE = ROOT / "docs/architectures.md"
BUDGET = 0.5
TOLERANCE = 1e-6
PEER_SECONDS = 30

_TIMM = """
    mobilenetv1_100 mobilenetv2_100 mobilenetv3_large_100 legacy_xception ghostnet_100 mnasnet_100
    mixnet_s nasnetalarge efficientnet_b0 resnet18 resnet50 resnext50_32x4d regnety_004 densenet121
    convnext_atto vit_tiny_patch16_224 mobilevit_xxs"""
_TORCHVISION = (
    "shufflenet_v2_x1_0 squeezenet1_1 vgg11_bn alexnet googlenet lraspp_mobilenet_v3_large"
)
NAMED = [
    *(f"timm:{name}" for name in _TIMM.split()),
    *(f"torchvision:{name}" for name in _TORCHVISION.split()),
    *NETWORKS,
]
Row = dict[str, Any]


def draw(count: int = 30) -> list[str]:
    """Further timm models at random: under 30M parameters, convolutional, no query layer."""
    names = [n for n in timm.list_models() if n not in _TIMM.split() and not n.startswith("test_")]
    random.Random(0).shuffle(names)
    drawn: list[str] = []
    while len(drawn) < count:
        with torch.device("meta"):
            model = timm.create_model(name := names.pop(0))
        spatial = sum(isinstance(m, nn.Conv2d) and max(m.kernel_size) > 1 for m in model.modules())
        parts = {path.rpartition(".")[2] for path, _ in model.named_modules()}
        small = sum(p.numel() for p in model.parameters()) < 30e6
        if small and spatial >= 5 and not parts & {"qkv", "kv", "q", "query"}:
            drawn.append(f"timm:{name}")
    return drawn


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    library, _, model = name.rpartition(":")
    if library == "timm":
        return timm.create_model(model).eval()
    if library == "torchvision":
        options = {"googlenet": {"init_weights": False}, "lraspp": {"weights_backbone": None}}
        return torchvision.models.get_model(model, **options.get(model.split("_")[0], {})).eval()
    return NETWORKS[model]().eval()


def images(model: nn.Module, count: int) -> Tensor:
    """Noise, at the first of a few small sizes that the model accepts."""
    config = getattr(model, "pretrained_cfg", {})
    native = config.get("input_size", (3, 224, 224))[-1]
    sizes = [] if config.get("fixed_input_size") else [64, 96, 128]
    size = next((size for size in sizes if _accepts(model, size)), native)
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))


def _accepts(model: nn.Module, size: int) -> bool:
    try:
        with torch.no_grad():
            model(torch.zeros(2, 3, size, size))
    except (AssertionError, RuntimeError):
        return False
    return True


def flops(model: nn.Module, inputs: Tensor) -> int:
    math_attention = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with torch.no_grad(), math_attention, FlopCounterMode(display=False) as counter:
        model.eval()(inputs)
    return counter.get_total_flops()


def runs_alike(model: nn.Module, pruned: nn.Module, inputs: Tensor) -> bool:
    """Whether the outputs are finite and keep their shapes, in eval and in train mode."""
    for training in (False, True):
        with torch.no_grad():
            old, new = (
                [y for y in tree_leaves(copy.deepcopy(m).train(training)(inputs)) if y is not None]
                for m in (model, pruned)
            )
        if [y.shape for y in old] != [y.shape for y in new]:
            return False
        if not all(y.isfinite().all() for y in new):
            return False
    return True


def wiring(model: nn.Module, inputs: Tensor) -> Row:
    """Slice at a random policy, without refitting, and compare with the oracle."""
    start = time.perf_counter()
    graph = trace(model, lambda model, batch: model(batch), inputs)
    seconds = time.perf_counter() - start
    narrowest, full = FlopsCost(graph)([[g.widths[end] for g in graph.groups] for end in (0, -1)])
    pruned = graph.slice(model, random_keep(graph, seed=0)[1])
    return {
        "groups": len(graph.groups),
        "floor": float(narrowest / full),
        "trace_seconds": round(seconds, 1),
        "frozen": dict(Counter(graph.frozen.values())),
        "discrepancy": discrepancy(model, pruned, inputs),
    }


def end_to_end(name: str, model: nn.Module, inputs: Tensor) -> Row:
    try:
        result = amc.prune(model, inputs, flops=BUDGET, episodes=4, recover=False, device="cpu")
    except AmcError as error:
        return {"status": "refused", "detail": str(error)}
    pruned, few = result.model.eval(), inputs[:2]
    with tempfile.TemporaryDirectory() as folder:
        loaded = amc.load(result.save(Path(folder) / "run"), model=build(name))
    kept = flops(loaded, few) / flops(model, few)
    with torch.no_grad():
        pairs = list(zip(tree_leaves(loaded(few)), tree_leaves(pruned(few)), strict=True))
    checks = {
        "over budget": kept <= BUDGET,
        "wrong": runs_alike(model, pruned, few),
        "loads differently": all((a - b).norm() <= 1e-3 * b.norm() for a, b in pairs),
    }
    return {"status": next((k for k, passed in checks.items() if not passed), "ok"), "flops": kept}


def torch_pruning(model: nn.Module, inputs: Tensor) -> Row:
    """Remove 30% of every layer but the classifiers, with no setting for any one model."""
    import torch_pruning as tp

    pruned = copy.deepcopy(model)
    classes = tree_leaves(model(inputs))[0].shape[1]
    layers = [m for m in pruned.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    with _deadline(PEER_SECONDS):
        tp.pruner.BasePruner(
            pruned,
            inputs,
            importance=tp.importance.GroupMagnitudeImportance(),
            pruning_ratio=0.3,
            ignored_layers=[layer for layer in layers if len(layer.weight) == classes],
        ).step()
    right = runs_alike(model, pruned, inputs) and discrepancy(model, pruned, inputs) < TOLERANCE
    return {
        "status": "ok" if right else "wrong",
        "flops": flops(pruned, inputs) / flops(model, inputs),
    }


@contextmanager
def _deadline(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise TimeoutError(f"no result after {seconds} s")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)  # again and again, in case it is caught
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def attempt(step: Any, *args: Any) -> Row:
    try:
        return step(*args)
    except Exception as error:  # a crash is a result of this benchmark
        status = "timed out" if isinstance(error, TimeoutError) else "crashed"
        return {"status": status, "detail": f"{type(error).__name__}: {error}".splitlines()[0]}


def measure(name: str) -> Row:
    model = build(name)
    inputs = images(model, 64)
    few = inputs[:2].double()
    exact = randomize(model, inputs[:8])
    ours, theirs = attempt(wiring, exact, few), attempt(torch_pruning, exact, few)
    ours = attempt(end_to_end, name, fit_statistics(exact.float(), inputs[:16]), inputs) | ours
    if ours.get("discrepancy", 0) > TOLERANCE:
        ours["status"] = "wrong"
    return {"size": inputs.shape[-1], "amc": ours, "torch_pruning": theirs}


def table(results: Row) -> str:
    def cell(row: Row) -> str:
        return f"ok, {row['flops']:.1%}" if row["status"] == "ok" else f"**{row['status']}**"

    text = INTRODUCTION.format(**{p.replace("-", "_"): version(p) for p in LIBRARIES})
    for title, names in (("Named architectures", NAMED), ("A random draw", results["draw"])):
        rows = {name: results["rows"][name] for name in names if name in results["rows"]}
        if not rows:
            continue
        counts = [Counter(row[who]["status"] for row in rows.values()) for who in PRUNERS]
        ours, theirs = (", ".join(f"{n} {s}" for s, n in c.most_common()) for c in counts)
        text += f"\n## {title}\n\nAMC: {ours}. Torch-Pruning: {theirs}.\n\n"
        text += (
            "| Model | Pixels | Groups | Floor | AMC | Torch-Pruning |\n|---|--:|--:|--:|---|---|\n"
        )
        for name, row in rows.items():
            found = row["amc"]
            floor = f"{found['floor']:.1%}" if "floor" in found else ""
            cells = [f"`{name}`", row["size"], found.get("groups", ""), floor]
            text += f"| {' | '.join(map(str, cells + [cell(row[who]) for who in PRUNERS]))} |\n"
    return text


PRUNERS = ("amc", "torch_pruning")
LIBRARIES = ("torch", "timm", "torch-pruning")
INTRODUCTION = """# Architectures

Written by `python benchmarks/architectures.py`, with torch {torch}, timm {timm} and
Torch-Pruning {torch_pruning}. Weights are random and inputs are noise, so this tests structure, not
accuracy. Models without a prefix are in `tests/support/networks.py`. The draw (seed 0) is from
timm's models under 30M parameters that have five or more spatial convolutions and no query layer.
AMC's rules were developed with these models at hand; the draw was fixed before any was traced.

- **AMC** runs `amc.prune(model, inputs, flops=0.5, episodes=4, recover=False)`. *ok* means that the
  saved and reloaded model meets the budget by `FlopCounterMode` (the percentage is the FLOPs kept),
  that it runs in eval and train mode, and that a slice at random widths passes the oracle.
  *refused* is an `AmcError`, as for a budget below the floor.
- **Torch-Pruning** removes 30% of the channels of every layer but the classifiers, by magnitude.
  It gets no settings for particular models; its `num_heads`, `channel_groups` and
  `customized_pruners` options exist to mend some of these failures by hand. *ok* means that the
  result runs in both modes and passes the same oracle; *wrong*, that it runs and does not;
  *timed out*, that it had no result after 30 seconds.
- **The oracle** is the original with the removed channels' outgoing weights zeroed, in float64; see
  [tracing](tracing.md#how-it-is-tested).
- **Floor** is the lowest budget that AMC can reach.
"""


@contextmanager
def stored() -> Iterator[Row]:
    """The results so far, which one process at a time may change."""
    RESULTS.parent.mkdir(exist_ok=True)
    with FileLock(Path(tempfile.gettempdir()) / "amc-architectures.lock"):
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"rows": {}}
        results["draw"] = results.get("draw") or draw()
        yield results
        RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
        TABLE.write_text(table(results), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="rows to run, even if they have a result")
    parser.add_argument("--shard", default="1/1", help="i/n: every n-th row, from the i-th")
    args = parser.parse_args()
    shard, shards = map(int, args.shard.split("/"))
    with stored() as results:
        mine = [*NAMED, *results["draw"]][shard - 1 :: shards]
        pending = args.names or [name for name in mine if name not in results["rows"]]
    for name in pending:
        row = measure(name)
        print(name, row, flush=True)
        with stored() as results:
            results["rows"][name] = row


if __name__ == "__main__":
    main()
