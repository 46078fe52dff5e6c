"""What a run is asked to do. This module imports no heavy library, so `--help` stays quick."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from amc.errors import AmcError

Agent = Literal["ddpg", "uniform", "sensitivity", "random", "ppo", "td3"]
Error = Literal["distance", "divergence", "top1", "top5", "metric"]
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
    error: Error | None = None
    """The error in the reward. By default the adapter's own metric or divergence, if it defines
    one, and otherwise the distance from the original's outputs. The paper uses top1."""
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
        if self.episodes is not None and self.episodes < 1:
            raise AmcError(f"episodes must be at least 1, not {self.episodes}")
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise AmcError(f"the time limit must be above 0 seconds, not {self.time_limit}")
        if not 0 <= self.seed < 2**32:
            raise AmcError(f"the seed must be between 0 and 2**32 - 1, not {self.seed}")
        _check_choice("agent", self.agent, get_args(Agent))
        _check_choice("error", self.error or "distance", get_args(Error))
        _check_choice("ranking", self.ranking, get_args(Ranking))


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise AmcError(f"unknown {option} {value!r}: choose from {', '.join(choices)}")
