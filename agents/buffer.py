"""A replay buffer for episodes of fixed length whose only reward comes at the end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.buffers import ReplayBuffer

BASELINE_RATE = 0.1
RIDGE = 1.0


class EpisodeBuffer(ReplayBuffer):
    """Gives every transition its episode's final reward, less a moving baseline.

    With gamma 1 that is the transition's whole return, so none bootstraps from the next.

    One noisy reward for dozens of actions says little about each. So after every episode the
    buffer fits all the rewards so far with one parabola for each step's action, and leaves in each
    transition only the part that its own action explains, in units of the noise.

    `caution` is a price on the square of an action, for a task whose neutral action is known to be
    good: an effect must then stand out from the noise before the agent follows it far.
    """

    def __init__(self, *args: Any, caution: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.caution = caution
        self.returns: list[float] = []

    def add(
        self,
        obs: NDArray[Any],
        next_obs: NDArray[Any],
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        if self.full:
            raise RuntimeError("more episodes were played than the buffer was made for")
        super().add(obs, next_obs, action, reward, np.ones_like(done), infos)
        if done.item():
            self.returns.append(reward.item())
            actions = self.actions[: self.size(), 0, 0].reshape(len(self.returns), -1)
            shares = credit(actions, np.array(self.returns)) - self.caution * actions**2
            self.rewards[: self.size(), 0] = shares.ravel()


def credit(actions: NDArray[Any], returns: NDArray[Any]) -> NDArray[Any]:
    """Each action's share of its episode's return, as (episodes, steps)."""
    features = np.stack([actions, actions**2], -1).astype(float)
    X, y = _less_baseline(features.reshape(len(actions), -1)), _less_baseline(returns)
    theta = np.linalg.solve(X.T @ X + RIDGE * np.eye(X.shape[1]), X.T @ y)
    shares = (features * theta.reshape(-1, 2)).sum(-1)
    return (shares - shares.mean(0)) / ((y - X @ theta).std() + 1e-12)


def _less_baseline(values: NDArray[Any]) -> NDArray[Any]:
    """Each value less the moving average of those before it."""
    result, baseline = np.empty_like(values), values[0]
    for i, value in enumerate(values):
        result[i] = value - baseline
        baseline = baseline + max(BASELINE_RATE, 1 / (i + 1)) * result[i]
    return result
