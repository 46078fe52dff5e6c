"""What every cut is made from, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from amc.cost.model import Costs
from amc.envs.problem import Decision, Policy
from amc.graph import Layer
from amc.model.traced import TracedModel
from amc.progress import Progress
from amc.pruning.candidate import Candidate
from amc.pruning.statistics import Statistics
from amc.settings import Ranking


@dataclass(frozen=True, eq=False)
class CutInputs:
    original: TracedModel
    statistics: Mapping[Layer, Statistics]
    widths: Sequence[Sequence[int]]
    """The legal widths of each channel group."""
    ranking: Ranking = "surgeon"


class Cut(ABC):
    """A `SearchSpace` that is built in closed form from the statistics of calibration."""

    STEP: ClassVar[str]
    """The name under which an unfinished run keeps what `prepare` gives."""
    decisions: Sequence[Decision]

    @classmethod
    def prepare(cls, inputs: CutInputs, progress: Progress) -> Any:
        """The slow part of making the cut, as JSON that may hold tensors and arrays."""
        return ()

    @abstractmethod
    def __init__(self, inputs: CutInputs, prepared: Any) -> None: ...

    @abstractmethod
    def costs(self, before: Costs) -> Costs:
        """The costs of the earlier cuts' policy followed by this one's, given `before` it."""

    @abstractmethod
    def build(self, policy: Policy, before: Candidate) -> Candidate:
        """Apply this cut's own sizes to what the earlier cuts have made."""
