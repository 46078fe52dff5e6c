"""Let any agent start from the sensitivity allocation."""

from typing import cast

import gymnasium
import numpy as np
from gymnasium import spaces

from amc.envs.allocation import cuts, first_within
from amc.envs.pruning import Action, ChannelPruningEnv, Observation

REACH = 4.0
"""How many times more or less sensitive than its estimate an action can declare a group."""


class AroundSensitivity(gymnasium.ActionWrapper[Observation, Action, Action]):
    """Actions become corrections to the sensitivity rule, in [-1, 1]; 0 is the rule's own choice.

    The rule cuts every group down to the same price, in estimated error per FLOP. Action `a` cuts
    the current group to `REACH ** a` times the price of the later ones, which is set so that the
    budget is just met. So one unit of noise means as much in a fragile group as in a redundant
    one, and what a group takes or leaves is spread over all later groups, not left to the last.
    """

    def __init__(self, env: gymnasium.Env[Observation, Action]) -> None:
        super().__init__(env)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self._pruning = cast(ChannelPruningEnv, env.unwrapped)
        self._policies, self._prices = cuts(self._pruning.problem)

    def action(self, action: Action) -> Action:
        env = self._pruning
        t = min(env.t, len(env.policy) - 1)
        policies = self._policies.copy()
        policies[:, :t] = env.policy[:t]
        if correction := float(np.clip(action, -1, 1).item()):
            shifted = self._prices.searchsorted(self._prices * REACH**correction, "right") - 1
            policies[:, t] = policies[shifted, t]
        width = policies[first_within(env.problem, policies), t]
        return np.array([1 - width / self._policies[0, t]], np.float32)
