"""A replay buffer for episodes of fixed length whose only reward comes at the end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.buffers import ReplayBuffer

BASELINE_RATE = 0.1
RIDGE = 1.0
RES = 0
CAUTION = 0.5


class EpisodeBuffer(ReplayBuffer):
    """Gives every transition its episode's final reward, less a moving baseline.

    With gamma 1 that is the transition's whole return, so none bootstraps from the next.

    One reward for dozens of actions says little about each. So the buffer also fits the episodes
    so far with one parabola for each step's action, and takes from each transition's reward what
    the *other* steps explain. Each step then sees its own effect, and little else.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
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
        super().add(obs, next_obs, action, reward, np.ones_like(done), infos)
        if done.item():
            self.returns.append(reward.item())
            actions = self.actions[: self.size(), 0, 0].reshape(len(self.returns), -1)
            self.rewards[: self.size(), 0] = credit(actions, np.array(self.returns)).ravel()


def credit(actions: NDArray[Any], returns: NDArray[Any]) -> NDArray[Any]:
    """Each action's share of its episode's return: (episodes, steps), scaled to unit spread."""
    features = np.stack([actions, actions**2], -1).astype(float)
    X, y = _less_baseline(features.reshape(len(actions), -1)), _less_baseline(returns)
    theta = np.linalg.solve(X.T @ X + RIDGE * np.eye(X.shape[1]), X.T @ y)
    own = (features * theta.reshape(-1, 2)).sum(-1)
    residual = y - X @ theta
    shares = own - own.mean(0) + RES * residual[:, None]
    return shares / (residual.std() + 1e-12) - CAUTION * actions**2


def _less_baseline(values: NDArray[Any]) -> NDArray[Any]:
    """Each value less the moving average of those before it."""
    result, baseline = np.empty_like(values), values[0]
    for i, value in enumerate(values):
        result[i] = value - baseline
        baseline = baseline + max(BASELINE_RATE, 1 / (i + 1)) * result[i]
    return result
