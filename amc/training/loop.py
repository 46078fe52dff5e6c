"""The one training loop: of a run's recovery, of `amc finetune` and of `amc compress`."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from amc.data import Samples
from amc.data.resizing import image_size, output_shapes
from amc.model.distance import alone
from amc.parallel import ALONE, Team
from amc.progress import SILENT, Progress
from amc.training.augment import MIN_SIDE, augment, mix, warp
from amc.training.distil import Lesson, Student, Weights
from amc.training.loader import Feed
from amc.workflows.effort import CHUNK

SHALLOW = 8
"""A model with no more layers than this needs little guidance."""
WARM_UP_STEPS = 10
TRIAL_STEPS, BACK_OFF = (10, 20, 30, 40, 60), 0.65
SMALL_UNTIL = 0.9
"""The last part of the schedule runs at full size, so that the model settles on that."""


class Optimizer(Protocol):
    def step(self, rate: float) -> None:
        """Apply the model's gradients, and clear them."""


@dataclass(frozen=True)
class Recipe:
    batch: int = CHUNK
    """Over the whole team."""
    rate: float = 5e-3
    """At the start. It falls in a straight line to 0."""
    weights: Weights = field(default_factory=Weights)
    augmentation: Literal["none", "light", "strong"] = "light"
    """Light is crops and flips. Strong also warps images and mixes them in pairs."""
    strong_until: float = 1.0
    """Warping blurs small images, so on those it gives way to light after this share."""
    shift: float = 1 / 8
    """How far a small image moves at most, as a share of its side."""
    tolerated_rise: float = 1.06
    """A deep or lightly pruned model has less to gain than the steps' noise costs it. So the rate
    backs off while the error on one fixed batch stands this far above where it started."""
    mixed_precision: bool = False
    """Compute in bfloat16, where the device has matrix units for it."""


@dataclass(frozen=True)
class Schedule:
    """Training ends with whichever is reached first."""

    steps: float = math.inf
    seconds: float = math.inf


class Trainer:
    """`for done in trainer.run(schedule)` trains `student.model`."""

    def __init__(
        self,
        student: Student,
        optimizer: Optimizer,
        samples: Samples,
        recipe: Recipe,
        seed: int,
        team: Team = ALONE,
    ) -> None:
        self.student, self.optimizer, self.recipe, self.team = student, optimizer, recipe, team
        self.steps, self.done, self.rate = 0, 0.0, recipe.rate
        self.generator = torch.Generator().manual_seed(seed)
        self.feed = Feed(samples, recipe.batch, student.device, self.generator, team)
        teach = partial(student.teacher.task.forward, student.teacher.model)
        crops = augment(example := samples[:2].batch(student.device), True, self.generator)
        large = min(image_size(example) or (0,)) >= MIN_SIDE
        self._strong_until = 1 if large else recipe.strong_until
        self._small = not student.resolution and output_shapes(teach, crops) is not None
        self._trial = self._lesson()
        self._tolerated = recipe.tolerated_rise * student.feature_error(self._trial, team.pool)
        try:
            self._backward(student, self._trial)
        except CheckpointError:
            student.unfold()
        if recipe.mixed_precision:
            usable = torch.tensor(float(_has_bfloat16(student.device) and self._suits_bfloat16()))
            student.precision = torch.bfloat16 if team.pool(usable) == 1 else None
        student.zero_grad()

    def run(
        self, schedule: Schedule, progress: Progress = SILENT, phase: str = "train"
    ) -> Iterator[float]:
        """Train from where the state stands. After each step, yield the share that is done."""
        student, start, before = self.team.wrap(self.student), time.monotonic(), self.done
        for percent in progress.track(range(int(100 * before) + 1, 101), phase):
            while self.done < percent / 100:
                self._step(student)
                elapsed = before + (time.monotonic() - start) / schedule.seconds
                by_clock = self.team.agree(elapsed) if schedule.seconds < math.inf else 0
                self.done = min(max(self.steps / schedule.steps, by_clock), 1)
                yield self.done

    def state(self) -> dict[str, Any]:
        """With the optimizer's own, all that the next steps depend on. Nothing is copied."""
        return {
            "position": [self.steps, self.done, self.rate],
            "feed": [self.feed.order, self.feed.taken],
            "generator": self.generator.get_state(),
            "parameters": [parameter.data for parameter in self.student.parameters()],
        }

    def load(self, state: dict[str, Any]) -> None:
        self.steps, self.done, self.rate = state["position"]
        self.feed.seek(*state["feed"])
        self.generator.set_state(state["generator"])
        overwrite(self.state()["parameters"], state["parameters"])

    def _step(self, student: torch.nn.Module) -> None:
        self._backward(student, self._lesson())
        self.steps += 1
        self.optimizer.step(self.rate * min(self.steps / WARM_UP_STEPS, 1) * (1 - self.done))
        watched = self.steps in TRIAL_STEPS and self._tolerated < math.inf
        if watched and self.student.feature_error(self._trial, self.team.pool) > self._tolerated:
            self.rate *= BACK_OFF

    @torch.enable_grad()
    def _backward(self, student: torch.nn.Module, lesson: Lesson) -> None:
        student(lesson, self.recipe.weights, self.team.pool).backward()

    def _lesson(self) -> Lesson:
        batch, share, kind = next(self.feed), None, self.recipe.augmentation
        strong = kind == "strong" and self.done < self._strong_until
        if strong:
            batch = warp(batch, self.generator, self.team)
        if kind != "none":
            small = self._small and self.done < SMALL_UNTIL
            batch = augment(batch, small, self.generator, self.team, self.recipe.shift)
        if strong:
            batch, share = mix(batch, self.generator, self.team)
        return self.student.lesson(batch, share)

    @torch.enable_grad()
    def _suits_bfloat16(self) -> bool:
        """Not if an operator lacks the type, or if rounding would drown the error."""
        student, trial = self.student, self._trial
        exact = student.feature_error(trial, alone)
        student.precision = torch.bfloat16
        try:
            student(trial, self.recipe.weights, alone).backward()
            return student.feature_error(trial, alone) < 1.1 * exact
        except RuntimeError:
            return False


@torch.no_grad()
def overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    """In place, so that each keeps its device and layout."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _has_bfloat16(device: torch.device) -> bool:
    """In matrix units. Emulated, and in AVX-512's vector units, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("amx_bf16"))
