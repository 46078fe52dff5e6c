"""Stop a run whose model and samples do not belong together, before any slow work."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from amc.data import Samples
from amc.data.classes import guessing, misnumbered
from amc.data.splits import Splits
from amc.errors import AmcError
from amc.model.evidence import MIN_SAMPLES, Evidence, settle
from amc.model.kinds import Classes, MultiLabel, Regression
from amc.model.scales import float_outputs
from amc.model.task import Task
from amc.model.traced import TracedModel
from amc.progress import Progress

MAX_GAIN, MIN_GAIN = 10.0, 0.04
"""How many times as large as in training a batch norm's inputs may be."""
CONSTANT = 1e-5
"""Outputs that vary by less than this share of their size differ only by rounding."""
MANY_CLASSES = 10
"""With fewer, data in which the model finds only one may be what it usually sees."""
ADVICE = (
    "check that the weights are trained, that the preprocessing (input size, mean, std) is the "
    "model's"
)


@dataclass(frozen=True)
class Checked:
    task: Task
    labelled: bool
    """Whether the samples have targets that give a score."""
    untrained: bool
    """Whether no batch norm has ever seen a batch, and no targets show that the model works."""
    one_answer: bool
    """Whether the same column is the highest for every sample, and no targets bear that out."""


def settle_and_check(
    task: Task, model: nn.Module, samples: Samples, device: Any, name: str, progress: Progress
) -> Checked:
    """Settle the task on some of the samples. Raise `AmcError` if they cannot be the model's."""
    with _input_gains(model) as gains:
        evidence = Evidence.gather(task, model, samples, device)
    task, table = settle(task, evidence), evidence.table
    targets = None
    if table is not None and evidence.targets is not None:
        targets = task.kind.targets(evidence.targets, table) if task.has_targets else None
        if targets is None and not task.own_score and name == "data":
            progress.note("The targets are not used, as they do not fit the model's outputs.")
    labelled, enough = targets is not None, len(samples) >= MIN_SAMPLES
    if table is not None and targets is not None and enough and _works(task, table, targets, name):
        return Checked(task, labelled, untrained=False, one_answer=False)

    tops = set() if table is None else set(Classes(evidence.link).answers(table).tolist())
    checked = Checked(task, labelled, never_trained(model), len(tops) == 1)
    if not checked.untrained:
        _check_gains(gains, name)
        if enough and _constant(evidence.outputs):
            raise AmcError(
                f"the model gives the same outputs for all of the {name}: {ADVICE}, "
                "and that the samples differ"
            )
        many = task.classifies and table is not None and table[0].numel() >= MANY_CLASSES
        if many and checked.one_answer and name == "data" and not labelled:
            raise AmcError(
                f"the model gives class {tops.pop()} for every sample that was tried: {ADVICE}, "
                "and that the data has several classes"
            )
    return checked


def settle_on_data(
    task: Task, original: TracedModel, data: Splits, progress: Progress, code: str | None = None
) -> Task:
    """Settle the task on the training samples, and check those and the test data.

    `code` names a model that was given without weights, which may have been forgotten.
    """
    model, device = original.module, original.device
    samples = data.training[: len(data.reward) + len(data.calibration)]
    found = settle_and_check(task, model, samples, device, "data", progress)
    if code and (found.untrained or (found.one_answer and at_initial_values(model))):
        raise AmcError(f"{code} gives a model that was never trained: give --weights")
    on_test = None
    if data.test is not None:
        tested = settle_and_check(task, model, data.test, device, "test data", progress)
        same = type(tested.task.kind) is type(found.task.kind)
        on_test = tested.task if same or (tested.labelled and not found.labelled) else None
    return replace(found.task, on_test=on_test, untrained=found.untrained)


def never_trained(model: nn.Module) -> bool:
    """Whether the model has batch norms that can learn, and none of them ever has."""
    norms = _norms(model).values()
    learning = [x for x in norms if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    shifted = any(x.bias is not None and x.bias.any() for x in learning)
    return bool(learning) and not shifted and not any(map(_has_statistics, norms))


def at_initial_values(model: nn.Module) -> bool:
    """Whether each layer is as PyTorch initialises it, or has the zero bias of other schemes."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
    bounded = all(m.weight.abs().max() <= 1.0001 / math.sqrt(m.weight[0].numel()) for m in layers)
    biases = [m.bias for m in layers if m.bias is not None]
    fresh = bounded or (len(biases) > 1 and not any(bias.any() for bias in biases))
    return fresh and not any(map(_has_statistics, _norms(model).values()))


def _works(task: Task, table: Tensor, targets: Tensor, name: str) -> bool:
    """Whether targets show that the model works. Raises if class labels show that it does not."""
    kind = task.kind
    answers = kind.answers(table)
    if isinstance(kind, Regression | MultiLabel):
        return kind.score(answers, targets) > 0.5
    if not task.classifies:
        return False
    labels, classes = targets.tolist(), kind.table(table).shape[1]
    of = "" if name == "data" else f" on the {name}"
    if how := guessing(labels, answers.tolist(), classes):
        raise AmcError(f"the original {how}{of}: {ADVICE}, and that the labels are its classes")
    if how := misnumbered(labels, answers.tolist()):
        raise AmcError(
            f"the original {how}{of}: the labels are not numbered as its classes are; "
            "class folders must sort in the model's order"
        )
    return len(answers.unique()) > 1


def _norms(model: nn.Module) -> dict[str, Any]:
    """Batch norms of any class, such as torchvision's frozen ones."""
    found = model.named_modules()
    return {name: m for name, m in found if torch.is_tensor(getattr(m, "running_var", None))}


def _has_statistics(norm: Any) -> bool:
    return bool(norm.running_mean.any() or (norm.running_var != 1).any())


@contextmanager
def _input_gains(model: nn.Module) -> Iterator[dict[str, float]]:
    """How many times as large as in training each batch norm's first input is, in running order."""
    gains: dict[str, float] = {}
    names = {norm: name for name, norm in _norms(model).items() if _has_statistics(norm)}

    def see(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        mean = norm.running_mean
        if names[norm] not in gains and inputs and inputs[0].shape[1:2] == mean.shape:
            trained = (norm.running_var + mean.square()).mean() + norm.eps
            gains[names[norm]] = float((inputs[0].float().square().mean() / trained).sqrt())

    hooks = [norm.register_forward_pre_hook(see) for norm in names if hasattr(norm, "eps")]
    try:
        yield gains
    finally:
        for hook in hooks:
            hook.remove()


def _check_gains(gains: dict[str, float], name: str) -> None:
    for i, (norm, gain) in enumerate(gains.items()):
        if gain > MAX_GAIN or (i == 0 and gain < MIN_GAIN):
            size = (
                f"{max(gain, 1 / max(gain, 1e-9)):,.0f} times as {'large' if gain > 1 else 'small'}"
            )
            raise AmcError(
                f"the {name} reaches {norm} {size} as what the model was trained on: preprocess "
                "it as in training, and check whether pixels run to 1 or to 255"
            )


def _constant(batches: Sequence[Any]) -> bool:
    """Whether no output depends on the sample."""
    for parts in zip(*map(float_outputs, batches), strict=False):
        first = parts[0][:1]
        alike = (
            x.shape[1:] == first.shape[1:] and torch.allclose(x, first, CONSTANT, 0) for x in parts
        )
        if not all(alike):
            return False
    return True
