"""What a run measured. Plain data: it goes to the terminal and to `results.json`."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Worst:
    """The class, label or column that lost most."""

    part: str
    """Class, label or column."""
    index: int
    metric: str
    before: float
    after: float
    samples: int
    too_rare: int
    """How many others have too few samples to be judged."""


@dataclass(frozen=True)
class Metrics:
    """One model, measured on one set of samples."""

    flops: int
    """Multiply-accumulates a sample, by `torch.utils.flop_counter`."""
    thop_flops: int | None
    """thop's own count; None where thop cannot run the model."""
    params: int
    score: float | None
    """`Summary.metric`, of which 1 is the best; None without targets."""
    agreement: float | None
    """How often the top class is the original's; None unless there are classes, and
    real samples of several."""
    divergence: float
    """The adapter's divergence from the original's outputs, averaged over samples."""
    latency: float | None = None
    """Seconds for a batch on `Summary.runtime`; None where it was not timed."""
    resolution: list[int] | None = None
    """Height and width of the input, where they are not the original's."""
    worst: Worst | None = None
    skill: float | None = None
    """How much of what the original knows is left: 1 for all of it, and 0 for guessing."""


@dataclass(frozen=True)
class Drop:
    """How many points of the metric a model loses, with its 95% confidence interval."""

    points: float
    low: float
    high: float
    enough: int | None
    """How many samples would narrow the interval to a point each way; None if it is that narrow."""
    metric: str = "top-1"


@dataclass(frozen=True)
class Summary:
    """A run's figures, all on samples that it did not calibrate, search or train on."""

    shortfall: str | None = field(default=None, kw_only=True)
    """How the model misses what was asked; None if it does not."""
    models: dict[str, Metrics]
    """By stage: original, uniform, sensitivity, pruned (the agent's), and recovered if it ran.
    Where a smaller input alone meets the budget, "resolution" follows the original. Fine-tuning
    has original, pruned (the model that it was given) and finetuned."""
    metric: str
    """What `Metrics.score` is, such as "top-1", "R²" or the adapter's name for its metric."""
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
    budget: dict[str, int] = field(default_factory=dict)
    """The limits that were asked for: flops, params, or latency in nanoseconds."""
    runtime: str = ""
    """What was timed, such as "ONNX Runtime, 1 thread, batch 1"."""
    drop: Drop | None = None
    """What the final model loses, under `max_drop`."""
    baselines: dict[str, float] = field(default_factory=dict)
    """The error of uniform and sensitivity, measured as an episode's is."""
    curve: dict[str, list[Metrics]] = field(default_factory=dict)
    """Accuracy against cost, by series: original, resolution, sensitivity and AMC."""
    split_seed: int = 0
    """The seed that decided which samples were held out."""
    outputs: str = "unknown"
    """The kind of outputs: classes, multi-label, regression, embeddings or unknown."""
    overlap: int = 0
    """How many samples of the test data the run had used. They count in no figure."""
    unrun: list[str] = field(default_factory=list)
    """The layers that the adapter's `forward` does not run."""
    pruned_before: bool = False
    """Whether "original" is the model of an earlier run."""

    @property
    def final(self) -> Metrics:
        """The figures of the model that the run gives."""
        return list(self.models.values())[-1]


@dataclass(frozen=True)
class Episode:
    """One line of the episode log."""

    error: float
    flops: int
    reward: float
    widths: list[int]
