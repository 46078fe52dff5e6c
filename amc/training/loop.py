"""The one training loop: of a run's recovery, of `amc finetune` and of `amc compress`."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from amc import parallel
from amc.data import Samples
from amc.data.resizing import image_size, output_shapes
from amc.progress import SILENT, Progress
from amc.training.augment import MIN_SIDE, augment, mix, warp
from amc.training.distil import Student, TeacherOutputs
from amc.training.loader import Loader
from amc.training.recipes import Recipe

WARM_UP_STEPS = 10
TRIAL_STEPS, BACK_OFF = (10, 20, 30, 40, 60), 0.65
SMALL_UNTIL = 0.9
"""The last part of the schedule runs at full size, so that the model settles on that."""


class Optimizer(Protocol):
    def step(self, learning_rate: float) -> None:
        """Apply the model's gradients, and clear them."""


@dataclass(frozen=True)
class Schedule:
    """Training ends with whichever is reached first."""

    steps: float = math.inf
    seconds: float = math.inf


class Trainer:
    """`for done in trainer.run(schedule)` trains `student.model`, on a part of each batch in each
    process."""

    def __init__(
        self, student: Student, optimizer: Optimizer, samples: Samples, recipe: Recipe, seed: int
    ) -> None:
        self.student, self.optimizer, self.recipe = student, optimizer, recipe
        self.steps, self.done, self.learning_rate = 0, 0.0, recipe.learning_rate
        self.generator, device = torch.Generator().manual_seed(seed), student.teacher.device
        self.loader = Loader(samples, recipe.batch, device, self.generator)
        teach = partial(student.task.forward, student.teacher.module)
        with parallel.alone():
            crops = augment(example := samples[:2].batch(device), True, self.generator)
        large = min(image_size(example) or (0,)) >= MIN_SIDE
        self._strong_until = 1 if large else recipe.strong_until
        self._small = not student.resolution and output_shapes(teach, crops) is not None
        self._trial = self._next_batch()
        self._tolerated = recipe.tolerated_rise * student.feature_error(self._trial)
        try:
            self._backward(student, self._trial)
        except CheckpointError:
            student.unfold()
        if recipe.mixed_precision:
            with parallel.alone():
                usable = _has_bfloat16(device) and self._suits_bfloat16()
            student.precision = torch.bfloat16 if all(parallel.gather(usable)) else None
        student.zero_grad()

    def run(
        self, schedule: Schedule, progress: Progress = SILENT, phase: str = "train"
    ) -> Iterator[float]:
        """Train from where the state stands. After each step, yield the share that is done."""
        student, start, before = parallel.data_parallel(self.student), time.monotonic(), self.done
        for percent in progress.track(range(int(100 * before) + 1, 101), phase):
            while self.done < percent / 100:
                self._step(student)
                elapsed = before + (time.monotonic() - start) / schedule.seconds
                by_clock = parallel.broadcast(elapsed) if schedule.seconds < math.inf else 0
                self.done = min(max(self.steps / schedule.steps, by_clock), 1)
                yield self.done

    def state(self) -> dict[str, Any]:
        """With the optimizer's own, all that the next steps depend on. Nothing is copied."""
        return {
            "position": [self.steps, self.done, self.learning_rate],
            "feed": [self.loader.order, self.loader.taken],
            "generator": self.generator.get_state(),
            "parameters": [parameter.data for parameter in self.student.parameters()],
        }

    def load(self, state: dict[str, Any]) -> None:
        self.steps, self.done, self.learning_rate = state["position"]
        self.loader.seek(*state["feed"])
        self.generator.set_state(state["generator"])
        overwrite(self.state()["parameters"], state["parameters"])

    def _step(self, student: torch.nn.Module) -> None:
        self._backward(student, self._next_batch())
        self.steps += 1
        warmth = min(self.steps / WARM_UP_STEPS, 1)
        self.optimizer.step(self.learning_rate * warmth * (1 - self.done))
        watched = self.steps in TRIAL_STEPS and self._tolerated < math.inf
        if watched and self.student.feature_error(self._trial) > self._tolerated:
            self.learning_rate *= BACK_OFF

    @torch.enable_grad()
    def _backward(self, student: torch.nn.Module, wanted: TeacherOutputs) -> None:
        with nullcontext() if self.recipe.pooled else parallel.alone():
            student(wanted, self.recipe.weights).backward()

    def _next_batch(self) -> TeacherOutputs:
        batch, share, kind = next(self.loader), None, self.recipe.augmentation
        strong = kind == "strong" and self.done < self._strong_until
        if strong:
            batch = warp(batch, self.generator)
        if kind != "none":
            small = self._small and self.done < SMALL_UNTIL
            batch = augment(batch, small, self.generator, self.recipe.shift)
        if strong:
            batch, share = mix(batch, self.generator)
        return self.student.ask_teacher(batch, share)

    def _suits_bfloat16(self) -> bool:
        """It does not if an operator lacks the type, or if rounding would drown the error."""
        exact = self.student.feature_error(self._trial)
        self.student.precision = torch.bfloat16
        try:
            self._backward(self.student, self._trial)
            return self.student.feature_error(self._trial) < 1.1 * exact
        except RuntimeError:
            return False


def shareable(batch: int) -> int:
    """The least batch size from `batch` up that gives each process as many pairs of samples."""
    unit = 2 * parallel.size()
    return math.ceil(batch / unit) * unit


@torch.no_grad()
def overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """In place, so that each keeps its device and layout."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _has_bfloat16(device: torch.device) -> bool:
    """In matrix units. Emulated, and in AVX-512's vector units, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("amx_bf16"))
