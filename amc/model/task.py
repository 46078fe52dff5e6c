"""How to call a model, and how to judge what it gives."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from amc.data import Batch, Forward
from amc.data.batches import targets_of
from amc.data.resizing import Size, resized
from amc.model.kinds import Classes, Outputs
from amc.settings import Error

Results = Iterable[tuple[Any, Batch]]


@dataclass(frozen=True, eq=False)
class Task:
    """What an adapter says of a model, with what `settle` has learned from its samples."""

    forward: Forward
    kind: Outputs = field(default_factory=Outputs)
    is_logits: Callable[[Any], bool] | None = None
    """The adapter's word on whether the outputs are class scores, if it gives one."""
    given_targets: Callable[[Batch], Any] = targets_of
    """Finds the targets in a batch."""
    has_targets: bool = True
    """False once they have proved not to be those of the outputs."""
    own_divergence: Callable[[Any, Any], Tensor] | None = None
    own_score: Callable[[Results], float | None] | None = None
    own_metric: str | None = None
    untrained: bool = False
    """Whether the model's batch norms have never seen data, and no targets show that it works."""
    on_test: "Task | None" = None
    """The task as the test data shows it, whose targets may say more than the run's own data."""

    @property
    def metric(self) -> str:
        """The name of the score."""
        return self.own_metric or self.kind.metric

    @property
    def classifies(self) -> bool:
        return isinstance(self.kind, Classes)

    @property
    def error(self) -> Error:
        """What a search lowers by default: whatever the adapter's author chose to judge by."""
        return "metric" if self.own_score else "divergence" if self.own_divergence else "distance"

    def at(self, size: Size | None) -> "Task":
        """The same task, with each batch's images resized before the model gets them."""
        if size is None:
            return self
        return replace(self, forward=lambda model, batch: self.forward(model, resized(batch, size)))

    def standardised(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """`forward`, in units in which all outputs matter alike."""
        return self.kind.standardised(self.forward(model, batch))

    def divergence(self, outputs: Any, reference: Any) -> Tensor:
        """How far each sample's outputs are from the original's."""
        return (self.own_divergence or self.kind.divergence)(outputs, reference)

    def targets(self, outputs: Any, batch: Batch) -> Tensor | None:
        """The batch's targets, in the form of the kind's answers; None if it has none such."""
        given = self.given_targets(batch) if self.has_targets else None
        if not (is_table(outputs) and isinstance(given, Tensor) and given.dim()):
            return None
        return self.kind.targets(given, outputs) if len(given) == len(outputs) else None

    def all_targets(self, results: Results) -> Tensor | None:
        """Those of all the batches, on the CPU, if each has some."""
        return joined([self.targets(outputs, batch) for outputs, batch in results])

    def score(self, results: Results) -> float | None:
        """The adapter's own metric, or else the kind's. None if there are no targets."""
        if self.own_score:
            return self.own_score(results)
        answers, targets = [], []
        for outputs, batch in results:
            if (found := self.targets(outputs, batch)) is None:
                return None
            answers.append(self.kind.answers(outputs).cpu())
            targets.append(found.cpu())
        score = self.kind.score(torch.cat(answers), torch.cat(targets)) if answers else math.nan
        return None if math.isnan(score) else score

    def agreement(self, outputs: Sequence[Tensor], references: Sequence[Tensor]) -> float:
        """The score against the original's answers, for outputs that are tables."""
        found, wanted = (self.kind.answers(torch.cat(list(x))) for x in (outputs, references))
        return self.kind.agreement(found, wanted)


def is_table(outputs: Any) -> bool:
    """Whether the outputs are one number, or one row of numbers, for each sample."""
    return isinstance(outputs, Tensor) and outputs.is_floating_point() and outputs.dim() in (1, 2)


def joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    """On the CPU; None if there are no parts, if one is missing, or if their rows differ."""
    found = [part.cpu() for part in parts if isinstance(part, Tensor) and part.dim()]
    alike = len(found) == len(parts) and len({part.shape[1:] for part in found}) == 1
    return torch.cat(found) if alike else None
