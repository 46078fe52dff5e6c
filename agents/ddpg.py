"""AMC's agent."""

from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3 import DDPG
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from amc.agents.buffer import EpisodeBuffer

ACTOR_LEARNING_RATE, CRITIC_LEARNING_RATE = 3e-4, 3e-3
SIGMA_START, SIGMA_END = 0.3, 0.15
CAUTION = 0.7
WARM_UP = 0.25
"""The share of the episodes that are played before learning starts."""
WIDTH, BATCH, UPDATES = 64, 256, 12


class StepFeatures(BaseFeaturesExtractor):
    """The observation, and its first feature (the step) again as one-hot.

    Neighbouring layers look almost alike, and a short search has too few updates to learn to tell
    them apart by a scalar.
    """

    def __init__(self, observation_space: gymnasium.spaces.Box, steps: int) -> None:
        super().__init__(observation_space, observation_space.shape[0] + steps)
        self.steps = steps

    def forward(self, observations: Tensor) -> Tensor:
        step = (observations[:, 0] * (self.steps - 1)).round().long()
        return torch.cat([observations, nn.functional.one_hot(step, self.steps)], 1)


class AmcDDPG(DDPG):
    """SB3's DDPG, for a planned number of episodes of `steps` steps each. It differs in that:

    - exploration is a normal around the actor's action, truncated to the legal range (SB3's is
      clipped), whose spread decays over the search;
    - gamma is 1, and every transition carries the final reward (see `EpisodeBuffer`);
    - the actor and the critic have separate learning rates;
    - the actor starts at the middle of the action space, and the warm-up explores around it. With
      `cold_start`, the warm-up is uniformly random instead, as in the paper.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any] | VecEnv,
        steps: int,
        episodes: int,
        seed: int = 0,
        cold_start: bool = False,
        learns: bool = True,
    ) -> None:
        super().__init__(
            "MlpPolicy",
            env,
            buffer_size=steps * episodes,
            learning_starts=steps * (round(WARM_UP * episodes) if learns else episodes),
            batch_size=BATCH,
            gamma=1.0,
            train_freq=steps,
            gradient_steps=UPDATES * getattr(env, "num_envs", 1),
            replay_buffer_class=EpisodeBuffer,
            replay_buffer_kwargs={"caution": 0.0 if cold_start else CAUTION},
            policy_kwargs={
                "net_arch": [WIDTH, WIDTH],
                "activation_fn": nn.SiLU,
                "features_extractor_class": StepFeatures,
                "features_extractor_kwargs": {"steps": steps},
                "optimizer_kwargs": {"fused": True},
            },
            seed=seed,
            device="cpu",
        )
        self.cold_start = cold_start
        self.rng = np.random.default_rng(seed)
        for parameter in self.actor.mu[-2].parameters():
            nn.init.zeros_(parameter)

    @property
    def sigma(self) -> float:
        """The spread of exploration, in SB3's action range of [-1, 1]."""
        done = self.num_timesteps / self.buffer_size
        return (1 + 2 * self.cold_start) * SIGMA_START * (SIGMA_END / SIGMA_START) ** done

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        if self.cold_start and self.num_timesteps < learning_starts:
            return super()._sample_action(learning_starts, None, n_envs)
        with torch.no_grad():
            mean = self.actor(torch.as_tensor(self._last_obs)).numpy()
        action = self.rng.normal(mean, self.sigma)
        while (outside := abs(action) > 1).any():
            action[outside] = self.rng.normal(mean[outside], self.sigma)
        return self.policy.unscale_action(action), action

    def _update_learning_rate(self, optimizers: Any) -> None:
        update_learning_rate(self.actor.optimizer, ACTOR_LEARNING_RATE)
        update_learning_rate(self.critic.optimizer, CRITIC_LEARNING_RATE)
