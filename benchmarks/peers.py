"""Other pruners, for the benchmarks to run beside AMC: `pip install -e ".[benchmarks]"`.

Each takes a classifier, leaves it unchanged, and returns a smaller copy in eval mode.
"""

import copy
import itertools
import math
from typing import Literal

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

from amc.graph.flops import count_flops

Batches = list[tuple[Tensor, Tensor]]
Criterion = Literal["magnitude", "taylor", "isomorphic"]

# Torch-Pruning's ways to use each criterion: (importance, ranked over all layers, isomorphic).
_VARIANTS = {
    "magnitude": [("magnitude", False, False), ("magnitude", True, False)],
    "taylor": [("taylor", False, False), ("taylor", True, False)],
    "isomorphic": [("magnitude", True, True), ("taylor", True, True)],
}
_BISECTIONS = 9


def recalibrate(model: nn.Module, batches: Batches) -> nn.Module:
    """Replace the batch-norm statistics of `model`, in place, by their mean over `batches`."""
    update_bn(batches, model)
    return model.eval()


def torch_pruning(
    model: nn.Module, criterion: Criterion, calibration_batches: Batches, flops: float
) -> nn.Module:
    """Torch-Pruning's best result with `criterion`, just within the budget, not recalibrated.

    Four settings are tried: the criterion's two variants, each with residual streams pruned and
    left whole. They are recalibrated on half of the batches (there must be two or more), and the
    lowest loss on the other half wins.
    """
    model = copy.deepcopy(model).eval().requires_grad_()
    if criterion != "magnitude":
        for inputs, labels in calibration_batches:
            F.cross_entropy(model(inputs), labels).backward()
    example = calibration_batches[0][0][:1]
    candidates = [
        _within_budget(model, example, flops, variant, streams)
        for variant, streams in itertools.product(_VARIANTS[criterion], (True, False))
    ]

    def loss(candidate: nn.Module) -> float:
        recalibrated = recalibrate(copy.deepcopy(candidate), calibration_batches[::2])
        return _loss(recalibrated, calibration_batches[1::2])

    return min((candidate for candidate in candidates if candidate is not None), key=loss)


def fastnas(model: nn.Module, batches: Batches, flops: float, divisor: int = 8) -> nn.Module:
    """NVIDIA Model Optimizer's FastNAS on timm's MobileNetV2, with widths in steps of `divisor`.

    It scores up to 20 widths of every group, each on all of `batches`, so its time is proportional
    to the number of images. Given 50 batches or more, it also recalibrates batch norm before each
    score. The budget is by its own count of FLOPs.
    """
    import modelopt.torch.prune as mtp

    config = mtp.fastnas.FastNASConfig()
    config["nn.Conv2d"]["*"]["channel_divisor"] = divisor
    config["nn.BatchNorm2d"]["*"]["feature_divisor"] = divisor
    config["nn.Linear"]["*"]["feature_divisor"] = divisor
    pruned, _ = mtp.prune(
        _as_torchvision(model),
        mode=[("fastnas", config)],
        constraints={"flops": f"{100 * flops}%"},
        dummy_input=batches[0][0][:1],
        config={
            "data_loader": batches,
            "collect_func": lambda batch: batch[0],
            "score_func": lambda candidate: -_loss(candidate.eval(), batches),
            "verbose": False,
        },
    )
    return pruned.eval()


def _within_budget(
    model: nn.Module, example: Tensor, flops: float, variant: tuple[str, bool, bool], streams: bool
) -> nn.Module | None:
    """The least pruned model that fits, by bisection on the ratio of channels removed."""
    budget = flops * count_flops(model, _call, example)
    low, high, best, best_flops = 0.0, 1.0, None, 0
    for _ in range(_BISECTIONS):
        ratio = (low + high) / 2
        try:
            pruned = _prune(model, example, ratio, variant, streams)
            count = count_flops(pruned, _call, example)
        except (IndexError, RuntimeError):
            if not streams:
                raise
            return None  # it does not follow the zero-padded shortcuts of the CIFAR ResNets
        low, high = (low, ratio) if count <= budget else (ratio, high)
        if best_flops < count <= budget:
            best, best_flops = pruned, count
    return best


def _prune(
    model: nn.Module, example: Tensor, ratio: float, variant: tuple[str, bool, bool], streams: bool
) -> nn.Module:
    import torch_pruning as tp

    pruned = copy.deepcopy(model)
    for theirs, ours in zip(pruned.parameters(), model.parameters(), strict=True):
        theirs.grad = ours.grad
    ignored = [[module for module in pruned.modules() if isinstance(module, nn.Linear)][-1]]
    if not streams:
        graph = tp.DependencyGraph().build_dependency(pruned, example_inputs=example)
        ignored += [
            group[0].dep.target.module
            for group in graph.get_all_groups(ignored_layers=list(ignored))
            if any("AddBackward" in type(dep.target.grad_fn).__name__ for dep, _ in group)
        ]
    importance, global_pruning, isomorphic = variant
    tp.pruner.BasePruner(
        pruned,
        example,
        importance={
            "magnitude": tp.importance.GroupMagnitudeImportance,
            "taylor": tp.importance.GroupTaylorImportance,
        }[importance](),
        pruning_ratio=ratio,
        global_pruning=global_pruning,
        isomorphic=isomorphic,
        ignored_layers=ignored,
    ).step()
    pruned.zero_grad()
    return pruned


def _as_torchvision(model: nn.Module) -> nn.Module:
    """The same network in torchvision's class, which lists its tensors in the same order."""
    twin = torchvision.models.mobilenet_v2()
    twin.load_state_dict(dict(zip(twin.state_dict(), model.state_dict().values(), strict=True)))
    return twin.to(next(model.parameters()).device).eval()


@torch.no_grad()
def _loss(model: nn.Module, batches: Batches) -> float:
    losses = [F.cross_entropy(model(inputs), labels).item() for inputs, labels in batches]
    mean = sum(losses) / len(losses)
    return math.inf if math.isnan(mean) else mean


def _call(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs)
