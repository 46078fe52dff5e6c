"""The Gymnasium environment."""

import math
from dataclasses import asdict
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from amc.envs.allocation import first_within, nearest, spend
from amc.envs.problem import Problem

Observation: TypeAlias = NDArray[np.float32]
Action: TypeAlias = NDArray[np.float32]


class ChannelPruningEnv(gymnasium.Env[Observation, Action]):
    """Choose how much of each channel group to remove, within a budget (He et al., 2018).

        env = gymnasium.make("amc:amc/ChannelPruning-v0", model=model, data=images, flops=0.5)
        observation, _ = env.reset(seed=0)
        done = False
        while not done:
            observation, reward, done, _, info = env.step(env.action_space.sample())
        pruned = env.unwrapped.problem.build(info["widths"])

    An episode has one step for each group, in the order in which the network produces them.

    ## Observation

    | Index | Feature | Scaled to [0, 1] by |
    |---|---|---|
    | 0 | t, the step | the last step |
    | 1-6 | n, c, h, w, stride and k of the group's first layer | the largest of any group |
    | 7 | FLOPs of the layers that the group touches | the original's FLOPs |
    | 8 | FLOPs removed so far | the original's FLOPs |
    | 9 | FLOPs that later groups touch | the sum over all groups |
    | 10 | The previous action, as it was applied | |

    Under a budget of parameters or latency, features 7 to 9 are of that cost.

    ## Action

    The fraction of the group to remove, in [0, 1]. It is rounded to a legal width, and raised if
    the budget would otherwise be out of reach. After the last step, unspent budget goes back to
    the groups that gain most from it.

    ## Reward

    0 until the last step, then `-error * ln(flops)`, on a few samples that the env's generator
    draws anew for each episode. `reward="params"` gives `-error * ln(params)`, and "mnasnet"
    `(1 - error) * (latency / target) ** -0.07`. The last `info` holds `error`, `accuracy`, `flops`,
    `params`, `widths` and, under such a budget, the predicted `latency` in nanoseconds.

    ## Arguments

    `gymnasium.make` takes those of `amc.prune` that describe the model, data, budget and reward,
    and makes a `Problem` of them.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.observation_space = spaces.Box(0, 1, (11,), np.float32)
        self.action_space = spaces.Box(0, 1, (1,), np.float32)

        decisions = self.problem.decisions
        self._original = self.problem.cost(self.problem.full)
        shapes = np.array([decision.shape for decision in decisions])
        touched = np.array([decision.touched for decision in decisions])
        self._features = np.zeros((len(decisions), 11), np.float32)
        self._features[:, 0] = np.linspace(0, 1, len(decisions))
        self._features[:, 1:7] = shapes / shapes.max(0)
        self._features[:, 7] = touched / self._original
        self._features[:, 9] = 1 - touched.cumsum() / max(touched.sum(), 1)
        self.policy, self.t = self.problem.full, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.policy, self.t = self.problem.full, 0
        return self._observe(0.0), {}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self.t == len(self.policy):
            raise gymnasium.error.ResetNeeded("the episode has ended: call reset()")
        asked = np.asarray(action, float).item()
        if math.isnan(asked):
            raise ValueError("the action is NaN")
        applied = self._apply(min(max(asked, 0), 1))
        self.t += 1
        if self.t < len(self.policy):
            return self._observe(applied), 0.0, False, False, {}

        problem = self.problem
        self.policy = spend(problem, self.policy)
        named = problem.costs or {"flops": problem.cost}
        costs = {name: int(cost(self.policy)) for name, cost in named.items()}
        score = problem.score(self.policy, self.np_random)
        info = {**asdict(score), **costs, "widths": self.policy.tolist()}
        return self._observe(applied), problem.reward(score.error, costs), True, False, info

    def _apply(self, removed: float) -> float:
        """The paper's Algorithm 1: keep no more than leaves room for later groups' floors."""
        t, widths = self.t, self.problem.decisions[self.t].widths
        options = widths[widths <= nearest(widths, 1 - removed)][::-1]
        policies = np.tile(self.problem.floor, (len(options), 1))
        policies[:, :t], policies[:, t] = self.policy[:t], options
        self.policy[t] = options[first_within(self.problem, policies)]
        return float(1 - self.policy[t] / widths[-1])

    def _observe(self, applied: float) -> Observation:
        observation = self._features[min(self.t, len(self.policy) - 1)].copy()
        observation[8] = 1 - self.problem.cost(self.policy) / self._original
        observation[10] = applied
        return observation.clip(0, 1)
