"""Stop a run whose model and samples do not belong together, before any slow work."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from amc.data import Samples
from amc.data.classes import guessing, misnumbered
from amc.data.splits import Splits
from amc.errors import AmcError
from amc.model.evidence import MIN_SAMPLES, Evidence, settle
from amc.model.kinds import MultiLabel, Regression, mean_auc
from amc.model.scales import float_outputs
from amc.model.task import Task
from amc.model.traced import TracedModel
from amc.progress import Progress

WORKS = 0.5
"""A skill above this shows that the model works."""
MAX_GAIN, MIN_GAIN = 10.0, 0.04
"""How many times as large as in training a batch norm's inputs may be."""
CONSTANT, FAINT = 1e-5, 0.05
"""Outputs hardly vary below these shares: of their size, and of the spread between classes."""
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
    skill: float
    """How well the outputs fit the targets: 1 at best, 0 for a guess, and NaN without targets."""


def settle_and_check(
    task: Task, model: nn.Module, samples: Samples, device: Any, name: str, progress: Progress
) -> Checked:
    """Settle the task on some of the samples. Raise `AmcError` if they cannot be the model's."""
    with _input_gains(model) as gains:
        evidence = Evidence.gather(task, model, samples, device)
    task, table = settle(task, evidence), evidence.table
    targets, skill, enough = None, math.nan, len(samples) >= MIN_SAMPLES
    if table is not None and evidence.targets is not None:
        targets = task.kind.targets(evidence.targets, table) if task.has_targets else None
        if targets is None and not task.own_score and name == "data":
            progress.note("The targets are not used, as they do not fit the model's outputs.")
        if enough:
            skill = 0.0 if targets is None else _skill(task, table, targets, name)
    task = replace(task, untrained=not skill > WORKS and never_trained(model))
    if not (skill > WORKS or task.untrained):
        _check_gains(gains, name)
        stuck = task.classifies and targets is None and name == "data" and _one_class(task, table)
        if stuck or (enough and _constant(evidence.outputs)):
            raise AmcError(
                f"the model gives about the same outputs for all of the {name}: {ADVICE}, "
                "and that the samples differ"
            )
    return Checked(task, targets is not None, skill)


def settle_on_data(
    task: Task, original: TracedModel, data: Splits, progress: Progress, code: str | None = None
) -> Task:
    """Settle the task on the training samples, and check those and the test data.

    `code` names a model that was given without weights, which may have been forgotten.
    """
    model, device = original.module, original.device
    samples = data.training[: len(data.reward) + len(data.calibration)]
    found = settle_and_check(task, model, samples, device, "data", progress)
    if code and not found.skill > WORKS and (never_trained(model) or at_initial_values(model)):
        raise AmcError(f"{code} gives a model that was never trained: give --weights")
    on_test = None
    if data.test is not None:
        tested = settle_and_check(task, model, data.test, device, "test data", progress)
        fits = found.skill > 0.4 and isinstance(found.task.kind, Regression | MultiLabel)
        if fits and tested.skill < 0.1 and not task.own_score:
            raise AmcError(
                "the original predicts the targets of the data, but not those of the test data: "
                "give both the same preprocessing, and targets in the same units and order"
            )
        same = type(tested.task.kind) is type(found.task.kind)
        on_test = tested.task if same or (tested.labelled and not found.labelled) else None
    return replace(found.task, on_test=on_test)


def never_trained(model: nn.Module) -> bool:
    """Whether the model has batch norms that can learn, and none of them ever has."""
    norms = _norms(model).values()
    learning = [x for x in norms if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    shifted = any(x.bias is not None and x.bias.any() for x in learning)
    return bool(learning) and not shifted and not any(map(_has_statistics, norms))


def at_initial_values(model: nn.Module) -> bool:
    """Whether each layer is as PyTorch initialises it, or has the zero bias of other schemes."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
    # The largest of n uniform weights is all but sure to lie within 20/n of their bound.
    tops = [(m.weight.abs().max() * m.weight[0].numel() ** 0.5, m.weight.numel()) for m in layers]
    bounded = bool(layers) and all(1 - 20 / count - 0.004 < top < 1.004 for top, count in tops)
    biases = [m.bias for m in layers if m.bias is not None]
    fresh = bounded or (len(biases) > 1 and not any(bias.any() for bias in biases))
    return fresh and not any(map(_has_statistics, _norms(model).values()))


def _skill(task: Task, table: Tensor, targets: Tensor, name: str) -> float:
    """R², or the AUC rescaled, or 1 for classes. Raises if labels show that the model guesses."""
    kind, scores, answers = task.kind, task.kind.table(table), task.kind.answers(table)
    if isinstance(kind, MultiLabel):
        return 2 * mean_auc(scores, targets) - 1
    if not task.classifies:
        return kind.score(answers, targets) if isinstance(kind, Regression) else math.nan
    labels, classes = targets.tolist(), scores.shape[1]
    of = "" if name == "data" else f" on the {name}"
    how, skill = guessing(labels, answers.tolist(), classes), float(len(answers.unique()) > 1)
    if classes == 2 and (auc := mean_auc(scores.diff(), targets[:, None] == 1)) >= 0:
        how = f"has an AUC of {auc:.2f}, where guessing has 0.5" if auc < 0.55 else None
        skill = 2 * auc - 1  # A risk may rank well, and never pass 0.5.
    if how:
        raise AmcError(f"the original {how}{of}: {ADVICE}, and that the labels are its classes")
    if how := misnumbered(labels, answers.tolist()):
        raise AmcError(
            f"the original {how}{of}: the labels are not numbered as its classes are; "
            "class folders must sort in the model's order"
        )
    return skill


def _one_class(task: Task, table: Any) -> bool:
    """Whether one of many classes always wins, with scores that hardly vary."""
    scores = task.kind.table(table)
    one = scores.shape[1] >= MANY_CLASSES and len(scores.argmax(1).unique()) == 1
    return one and bool(scores.std(0).mean() < FAINT * scores.mean(0).std())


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

    with ExitStack() as hooks:
        for norm in (norm for norm in names if hasattr(norm, "eps")):
            hooks.enter_context(norm.register_forward_pre_hook(see))
        yield gains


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
