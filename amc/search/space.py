"""What a search chooses from: decisions, what a policy costs, and the model that it gives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from amc.cost.model import Costs
from amc.envs.problem import Decision, Policy
from amc.pruning.candidate import Candidate


class SearchSpace(Protocol):
    """Each cut is one, and so is weight sparsity."""

    @property
    def decisions(self) -> Sequence[Decision]:
        """Their losses need only have the right shape, since probing finds their scale."""

    def costs(self, before: Costs) -> Costs:
        """The costs of a policy, given those of what the model was before."""

    def build(self, policy: Policy, before: Candidate) -> Candidate:
        """The model that the policy makes of `before`."""


class Chain:
    """Several spaces as one. A policy is theirs in a row, and they are applied in that order."""

    def __init__(self, spaces: Sequence[SearchSpace]) -> None:
        self.spaces = spaces
        self.decisions = [decision for space in spaces for decision in space.decisions]

    def costs(self, before: Costs) -> Costs:
        for space in self.spaces:
            before = space.costs(before)
        return before

    def build(self, policy: Policy, before: Candidate) -> Candidate:
        start = 0
        for space in self.spaces:
            before = space.build(policy[start : (start := start + len(space.decisions))], before)
        return replace(before, policy=policy)
