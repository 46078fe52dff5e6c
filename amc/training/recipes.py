"""Every way in which a model is trained: by recovery, fine-tuning and compression."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from amc.data import CHUNK
from amc.training.optimizer import BETAS

SHALLOW = 8
"""A model with no more layers than this needs little guidance."""


@dataclass(frozen=True)
class LossWeights:
    """The weights of the loss terms."""

    distance: float = 1.0
    divergence: float = 0.3
    features: float = 20.0
    labels: float = 0.0


@dataclass(frozen=True)
class Recipe:
    batch: int = CHUNK
    """The samples of one step, over all the processes."""
    learning_rate: float = 5e-3
    """It falls from this to 0 in a straight line."""
    betas: tuple[float, float] = BETAS
    weights: LossWeights = field(default_factory=LossWeights)
    augmentation: Literal["none", "light", "strong"] = "light"
    """Light is crops and flips. Strong also warps images and mixes them in pairs."""
    strong_until: float = 1.0
    """Warping blurs small images, so on those it gives way to light after this share."""
    shift: float = 1 / 8
    """How far a small image moves at most, as a share of its side."""
    tolerated_rise: float = 1.06
    """A deep or lightly pruned model has less to gain than the steps' noise costs it. So the
    learning rate backs off while the error on one fixed batch stands this far above its start."""
    mixed_precision: bool = False
    """Compute in bfloat16, where the device has matrix units for it."""
    pooled: bool = True
    """Whether the loss is that of the whole batch, not the mean of the processes' own losses."""

    def doubled(self) -> "Recipe":
        """For half the steps on twice the batch, by Adam's scaling rule (Malladi et al., 2022)."""
        first, second = (2 * beta - 1 for beta in self.betas)
        rate = self.learning_rate * 2**0.5
        return replace(self, batch=2 * self.batch, learning_rate=rate, betas=(first, second))

    def with_batch(self, batch: int, usual: int) -> "Recipe":
        """A batch that is larger than the `usual` one bears a higher learning rate."""
        return replace(
            self, batch=batch, learning_rate=self.learning_rate * (batch / usual) ** 0.25
        )


LIGHT = Recipe()
"""The recovery of a shallow model, or of one with a smaller input. There the original's features
do not lead to the outputs that are wanted."""
DEEP = Recipe(CHUNK, 4e-3, BETAS, LossWeights(features=400), "strong", strong_until=0.8)
"""A deep model overfits its few samples unless they are varied, and its features hold it close."""
FINETUNE = replace(DEEP, learning_rate=2.5e-3, tolerated_rise=1.5, mixed_precision=True)
FINETUNE_LABELS = 0.1
FOLLOW = Recipe(learning_rate=3e-3, augmentation="strong", tolerated_rise=math.inf)
"""Compressed weights follow the original."""
RELEARN = Recipe(
    learning_rate=1e-2,
    weights=LossWeights(distance=0.0, divergence=0.5, features=0.0, labels=0.5),
    shift=1 / 28,
    tolerated_rise=math.inf,
)
"""A small model that is compressed hard may leave the original's features behind."""
