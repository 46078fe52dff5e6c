"""A replay buffer for episodes of fixed length whose only reward comes at the end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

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
        self.fit: Fit | None = None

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
        if done.all():
            self.fit = self.fit or Fit(self.size())
            episodes = self.actions[self.size() - self.fit.steps : self.size(), :, 0].T
            for actions, final in zip(episodes, reward.tolist(), strict=True):
                self.fit.add(actions, final)

    def _get_samples(self, batch_inds: NDArray[Any], env: Any = None) -> ReplayBufferSamples:
        assert self.fit is not None
        actions = self.actions[batch_inds, :, 0]
        shares = self.fit.credit(batch_inds[:, None] % self.fit.steps, actions)
        self.rewards[batch_inds] = shares - self.caution * actions**2
        return super()._get_samples(batch_inds, env)


class Fit:
    """Least squares from each step's action and its square to the return, both less their moving
    averages. It keeps only sums, so an episode costs the same however many came before."""

    def __init__(self, steps: int) -> None:
        self.steps, self.count = steps, 0
        self.baseline, self.total, self.residue = np.zeros((3, 2 * steps + 1))
        self.gram = np.zeros((2 * steps + 1, 2 * steps + 1))

    def add(self, actions: NDArray[Any], reward: float) -> None:
        row = np.append(_features(actions), reward)
        change = row - self.baseline if self.count else np.zeros_like(row)
        self.count += 1
        rate = max(BASELINE_RATE, 1 / self.count)
        self.baseline = self.baseline + rate * change if self.count > 1 else row
        self.total, self.residue = self.total + row, self.residue + change
        self.gram += np.outer(change, change)
        theta = np.linalg.solve(
            self.gram[:-1, :-1] + RIDGE * np.eye(2 * self.steps), self.gram[:-1, -1]
        )
        misfit = np.append(-theta, 1)
        variance = (
            misfit @ self.gram @ misfit / self.count - (misfit @ self.residue / self.count) ** 2
        )
        self.theta = theta.reshape(-1, 2) / (max(variance, 0) ** 0.5 + 1e-12)

    def credit(self, steps: NDArray[Any], actions: NDArray[Any]) -> NDArray[Any]:
        """The share of the return that each action explains at its step."""
        means = self.total[:-1].reshape(-1, 2) / self.count
        return ((_features(actions) - means[steps]) * self.theta[steps]).sum(-1)


def _features(actions: NDArray[Any]) -> NDArray[Any]:
    return np.stack([actions, actions**2], -1).astype(float)
