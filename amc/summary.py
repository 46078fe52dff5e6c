"""What a run measured. Plain data: it goes to the terminal and to `results.json`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Figures:
    """One model, measured on one set of samples."""

    flops: int
    """Multiply-accumulates a sample, by `torch.utils.flop_counter`."""
    thop_flops: int | None
    """thop's own count; None where thop cannot run the model."""
    params: int
    score: float | None
    """Top-1 accuracy or the adapter's metric, in [0, 1]; None without labels."""
    agreement: float | None
    """How often the top class is the original's; None where outputs are not logits."""
    divergence: float
    """The adapter's divergence from the original's outputs, averaged over samples."""


@dataclass(frozen=True)
class Summary:
    """A run's figures, all on samples that it did not calibrate, search or train on."""

    models: dict[str, Figures]
    """By stage: original, uniform, sensitivity, pruned (the agent's), and recovered if it ran."""
    metric: str
    """What `Figures.score` is: "top-1" or the adapter's name for its metric."""
    measured_on: Literal["test", "held-out", "synthetic"]
    samples: int
    widths: dict[str, tuple[int, int]]
    """Channels kept and original channels, by group."""
    frozen: dict[str, str]
    """Why channels could not be pruned, by the layer that produces them."""
    counts: dict[str, int]
    """The effort spent: images, episodes and steps."""
    seconds: dict[str, float]
    """Time taken, by phase."""


@dataclass(frozen=True)
class Episode:
    """One line of the episode log."""

    error: float
    flops: int
    reward: float
    widths: list[int]
