"""What a run is asked to do. This module imports no heavy library, so `--help` stays quick."""

from dataclasses import dataclass
from typing import Literal

from amc.errors import AmcError

Agent = Literal["ddpg", "uniform", "sensitivity", "random", "ppo", "td3"]
Error = Literal["divergence", "top1", "top5", "metric"]
Ranking = Literal["surgeon", "magnitude"]


@dataclass(frozen=True)
class Settings:
    """The options of `amc train` and the keywords of `amc.prune`; saved with the run."""

    flops: float = 0.5
    """The fraction of the model's FLOPs (multiply-accumulates) to keep."""
    agent: Agent = "ddpg"
    """What chooses the widths."""
    episodes: int | None = None
    """Search episodes. By default, a count that follows from the model's cost."""
    recover: bool = True
    """End with a short distillation from the original."""
    time_limit: float | None = None
    """Seconds for the whole run, whose phases are planned to fit. More gives a better model."""
    error: Error = "divergence"
    """The error in the reward."""
    ranking: Ranking = "surgeon"
    """How the channels of a group are ordered. The paper uses magnitude."""
    cold_start: bool = False
    """Start the agent from random actions, as the paper does."""
    seed: int = 0
    """The same seed gives the same model."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default, a GPU when there is one."""

    def __post_init__(self) -> None:
        if not 0 < self.flops < 1:
            raise AmcError(f"flops is the fraction kept, above 0 and below 1, not {self.flops}")
