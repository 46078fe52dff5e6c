"""What a student is asked to do: follow its teacher, inside as well as at the outputs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc import parallel
from amc.data.resizing import Size, resized
from amc.graph import Layer
from amc.graph.copying import clone
from amc.graph.slicing import Mask
from amc.model.device import set_format
from amc.model.distance import distance
from amc.model.task import Task
from amc.model.traced import TracedModel
from amc.pruning.batch_norm import lines
from amc.pruning.folding import Folded
from amc.pruning.hooks import Call, LayerHook, by_weight
from amc.training.augment import partners
from amc.training.recipes import LossWeights

Features = dict[tuple[str, int], Tensor]
"""A layer's inputs, by the name of its weight and the number of the call."""


@dataclass(frozen=True, eq=False)
class TeacherOutputs:
    batch: Any
    reference: Any
    features: Features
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
        teacher: TracedModel,
        task: Task,
        keep: Mask | None = None,
        resolution: Size | None = None,
    ) -> None:
        super().__init__()
        self.model = clone(model).requires_grad_()
        self.teacher, self.task, self.resolution = teacher, task, resolution
        self.precision: torch.dtype | None = None
        """What both models compute in, if not float32."""
        layers = list(by_weight(model, teacher.graph.layers).values())
        # torch 2.14 corrupts the heap in the backward of a strided 1×1 convolution on the CPU, when
        # it is channels-last and has fewer inputs than a vector register holds.
        self._plain = teacher.device.type == "cpu" and any(
            x.kernel == 1 < x.stride and model.get_parameter(x.weight).shape[1] < 16 for x in layers
        )
        if self._plain:
            set_format(self.model, torch.contiguous_format)
        # What a widening layer reads is a narrow summary, like a residual stream: cheap to match.
        mixing = [x for x in layers if x.flops and not x.depthwise]
        self._layers = [x for x in mixing if len(x.inputs) <= len(x.outputs)] + mixing[-1:]
        self._kept = {
            x: torch.as_tensor(np.flatnonzero(keep[x.inputs]), device=teacher.device)
            for x in self._layers
            if keep is not None and not keep[x.inputs].all()
        }
        self._folded = {m: Folded(m, teacher.graph.layers) for m in (self.model, teacher.module)}

    def unfold(self) -> None:
        """Fold no batch norm, for a model that runs blocks again in its backward."""
        self._folded[self.model] = Folded(self.model, [])

    @torch.no_grad()
    def ask_teacher(self, batch: Any, share: Tensor | None = None) -> TeacherOutputs:
        if self._plain:
            batch = tree_map_only(Tensor, Tensor.contiguous, batch)
        shrunk = resized(batch, self.resolution)
        reference, features = self._run(self.teacher.module, shrunk)
        if self.resolution:
            reference = self._run(self.teacher.module, batch)[0]
        return TeacherOutputs(shrunk, reference, features, share)

    def forward(self, wanted: TeacherOutputs, weights: LossWeights) -> Tensor:
        """The loss. If no gradient comes back from the outputs, only the features teach."""
        task, (outputs, features) = self.task, self._run(self.model, wanted.batch)
        loss = torch.zeros((), device=self.teacher.device)
        if self.teacher.differentiable:
            divergence = parallel.mean(task.divergence(outputs, wanted.reference).mean())
            loss = weights.distance * task.kind.distance(outputs, wanted.reference, shared=True)
            loss = loss + weights.divergence * divergence.log1p()
            labelled = weights.labels and task.classifies
            if labelled and (labels := task.targets(outputs, wanted.batch)) is not None:
                logits, taught = map(task.kind.table, (outputs, wanted.reference))
                loss = loss + weights.labels * _cross_entropy(logits, taught, labels, wanted.share)
        if weights.features:
            loss = loss + weights.features * _feature_distance(features, wanted.features)
        return loss

    @torch.no_grad()
    def feature_error(self, wanted: TeacherOutputs) -> float:
        return float(_feature_distance(self._run(self.model, wanted.batch)[1], wanted.features))

    def _run(self, model: nn.Module, batch: Any) -> tuple[Any, Features]:
        features, calls = Features(), Counter[Layer]()

        def visit(call: Call) -> Tensor:
            if call.unpooled is not None:
                x = call.unpooled.movedim(1, -1)
            elif call.layer.kind == "linear":
                x = call.arguments["input"]
            else:
                x = lines(call.arguments["input"]).movedim(1, -1)
            x = x.flatten(0, -2)  # only a matrix has a quick way to select columns
            if model is not self.model and call.layer in self._kept:
                x = x.index_select(1, self._kept[call.layer])
            features[call.layer.weight, calls[call.layer]] = x
            calls[call.layer] += 1
            return call.run()

        with (
            torch.autocast(self.teacher.device.type, self.precision, self.precision is not None),
            self._folded[model],
            LayerHook(model, self._layers, visit),
        ):
            found = self.task.forward(model, batch), features
        return tree_map_only(Tensor, _full_precision, found) if self.precision else found


def _feature_distance(found: Features, wanted: Features) -> Tensor:
    """Over the layers that both models ran, on inputs of the same shape."""
    names = [name for name, x in found.items() if name in wanted and x.shape == wanted[name].shape]
    return distance([found[name] for name in names], [wanted[name] for name in names], shared=True)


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
