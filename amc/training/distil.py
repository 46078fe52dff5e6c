"""What a student is asked to do: follow its teacher, inside as well as at the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc.data.resizing import Size, resized
from amc.graph.channels import Layer
from amc.graph.copying import clone
from amc.model.device import set_format
from amc.model.distance import Pool, distance
from amc.model.task import Task
from amc.pruning.batch_norm import lines
from amc.pruning.folding import Folded
from amc.pruning.hooks import Call, Tap
from amc.pruning.refit import Mask
from amc.training.augment import partners


@dataclass(frozen=True)
class Weights:
    """Of the terms of the loss."""

    distance: float = 1.0
    divergence: float = 0.3
    features: float = 20.0
    labels: float = 0.0


@dataclass(frozen=True, eq=False)
class Teacher:
    task: Task
    model: nn.Module
    layers: Sequence[Layer]
    differentiable: bool = True
    """Whether gradients come back from the outputs. If not, only the features teach."""


@dataclass(frozen=True, eq=False)
class Lesson:
    """A batch, and what the teacher makes of it."""

    batch: Any
    reference: Any
    features: list[Tensor]
    share: Tensor | None
    """How much of each image is its own, if they were mixed."""


class Student(nn.Module):
    """`model` is a trainable copy of the given one, which has the teacher's channels in `keep`.

    Both models stay in eval mode: batches are too small for batch norm's own statistics. With
    `resolution`, the student gets images of that size, and follows the outputs for full-size ones.
    """

    def __init__(
        self,
        model: nn.Module,
        teacher: Teacher,
        keep: Mask | None = None,
        resolution: Size | None = None,
    ) -> None:
        super().__init__()
        self.model = clone(model).requires_grad_()
        self.teacher, self.resolution = teacher, resolution
        self.device = next(model.parameters()).device
        self.precision: torch.dtype | None = None
        """What both models compute in, if not float32."""
        # torch 2.14 corrupts the heap in the backward of a strided 1×1 convolution on the CPU, when
        # it is channels-last and has fewer inputs than a vector register holds.
        self._plain = self.device.type == "cpu" and any(
            x.kernel == 1 < x.stride and model.get_parameter(x.weight).shape[1] < 16
            for x in teacher.layers
        )
        if self._plain:
            set_format(self.model, torch.contiguous_format)
        # What a widening layer reads is a narrow summary, like a residual stream: cheap to match.
        mixing = [x for x in teacher.layers if x.flops and not x.depthwise]
        self._layers = [x for x in mixing if len(x.inputs) <= len(x.outputs)] + mixing[-1:]
        self._kept = {
            x: torch.as_tensor(np.flatnonzero(keep[x.inputs]), device=self.device)
            for x in self._layers
            if keep is not None and not keep[x.inputs].all()
        }
        self._folded = {each: Folded(each, teacher.layers) for each in (self.model, teacher.model)}

    def unfold(self) -> None:
        """For a model that runs blocks again in its backward, where nothing is folded."""
        self._folded[self.model] = Folded(self.model, [])

    @torch.no_grad()
    def lesson(self, batch: Any, share: Tensor | None = None) -> Lesson:
        if self._plain:
            batch = tree_map_only(Tensor, Tensor.contiguous, batch)
        shrunk = resized(batch, self.resolution)
        reference, features = self._run(self.teacher.model, shrunk)
        if self.resolution:
            reference = self._run(self.teacher.model, batch)[0]
        return Lesson(shrunk, reference, features, share)

    def forward(self, lesson: Lesson, weights: Weights, pool: Pool) -> Tensor:
        """The loss."""
        task, (outputs, features) = self.teacher.task, self._run(self.model, lesson.batch)
        loss = features[0].new_zeros(())
        if self.teacher.differentiable:
            divergence = pool(task.divergence(outputs, lesson.reference).mean())
            loss = weights.distance * task.kind.distance(outputs, lesson.reference, pool)
            loss = loss + weights.divergence * divergence.log1p()
            labelled = weights.labels and task.classifies
            if labelled and (labels := task.targets(outputs, lesson.batch)) is not None:
                logits, taught = map(task.kind.table, (outputs, lesson.reference))
                loss = loss + weights.labels * _cross_entropy(logits, taught, labels, lesson.share)
        if weights.features:
            loss = loss + weights.features * distance(features, lesson.features, pool)
        return loss

    @torch.no_grad()
    def feature_error(self, lesson: Lesson, pool: Pool) -> float:
        return float(distance(self._run(self.model, lesson.batch)[1], lesson.features, pool))

    def _run(self, model: nn.Module, batch: Any) -> tuple[Any, list[Tensor]]:
        features = []

        def visit(call: Call) -> Tensor:
            if call.unpooled is not None:
                x = call.unpooled.movedim(1, -1)
            elif call.layer.kind == "linear":
                x = call.arguments["input"]
            else:
                x = lines(call.arguments["input"]).movedim(1, -1)
            x = x.flatten(0, -2)  # only a matrix has a quick way to select columns
            cut = model is not self.model and call.layer in self._kept
            features.append(x.index_select(1, self._kept[call.layer]) if cut else x)
            return call.run()

        with (
            torch.autocast(self.device.type, self.precision, self.precision is not None),
            self._folded[model],
            Tap(model, self._layers, visit),
        ):
            found = self.teacher.task.forward(model, batch), features
        return tree_map_only(Tensor, _full_precision, found) if self.precision else found


def _full_precision(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _cross_entropy(logits: Tensor, taught: Tensor, labels: Tensor, share: Tensor | None) -> Tensor:
    """Of the labels that the teacher still sees: a flip turns left into right, and a crop may cut
    the object out. A label of a mixed image needs only its share of the top probability."""
    parts = [(labels, logits.new_ones(len(labels)) if share is None else share)]
    parts += [] if share is None else [(partners(labels), 1 - share)]
    odds, loss = (taught - taught.amax(1, keepdim=True)).exp(), logits.new_zeros(())
    for label, weight in parts:
        valid = odds.gather(1, label[:, None])[:, 0] >= weight
        loss = loss + (valid * weight * F.cross_entropy(logits, label, reduction="none")).mean()
    return loss
