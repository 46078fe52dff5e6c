"""Let any of the learning agents play, and note what it tried."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.noise import NormalActionNoise

from amc.agents.ddpg import SIGMA_START, WARM_UP, AmcDDPG

Env = gymnasium.Env[Any, Any]
PPO_EPISODES = 4
"""Episodes between PPO's updates."""
GREEDY_AT = (0.6, 0.7, 0.8, 0.9, 1.0)
"""How far into the search the agent is asked for its best guess."""


@dataclass(frozen=True)
class Outcome:
    reward: float
    info: dict[str, Any]
    """The env's last."""
    greedy: bool
    """Whether the episode was played without exploration."""
    actions: Sequence[list[float]]


def search(
    name: str,
    env: Env,
    steps: int,
    episodes: int,
    seed: int,
    cold_start: bool,
    log: Path | None = None,
) -> Generator[Outcome, None, None]:
    """Play `episodes` episodes of `steps` steps, and a few greedy ones late in the search.

    With `log`, SB3's logger writes to that folder for TensorBoard.
    """
    recorder = _Recorder(env)
    agent = _make(name, recorder, steps, episodes, seed, cold_start)
    # Without a logger, each `learn` would leave a temporary folder.
    with closing(configure(str(log), ["tensorboard"]) if log else Logger(None, [])) as logger:
        agent.set_logger(logger)
        for played in range(1, episodes + 1):
            if not recorder.outcomes:
                with torch.enable_grad():
                    agent.learn(steps, reset_num_timesteps=False)
            outcome = recorder.outcomes.pop(0)
            for key, value in {**outcome.info, "reward": outcome.reward}.items():
                if isinstance(value, int | float):
                    logger.record(f"search/{key}", value)
            logger.dump(played * steps)
            yield outcome
            if played in greedy_after(episodes):
                yield play_greedily(agent, env)


def greedy_after(episodes: int) -> set[int]:
    return {max(round(share * episodes), 1) for share in GREEDY_AT}


def play_greedily(agent: BaseAlgorithm, env: Env) -> Outcome:
    """One episode. It leaves `env` reset, as the agent's next `learn` expects."""
    observation, _ = env.reset()
    done, actions = False, []
    while not done:
        action = agent.predict(observation, deterministic=True)[0]
        observation, reward, done, _, info = env.step(action)
        actions.append(action.tolist())
    env.reset()
    return Outcome(float(reward), info, True, actions)


def replay(outcome: Outcome, env: Env, seed: int) -> Outcome:
    """The same actions in another env."""
    env.reset(seed=seed)
    for action in outcome.actions:
        _, reward, _, _, info = env.step(np.array(action, np.float32))
    return Outcome(float(reward), info, outcome.greedy, outcome.actions)


def _make(
    name: str, env: Env, steps: int, episodes: int, seed: int, cold_start: bool
) -> BaseAlgorithm:
    if name in ("ddpg", "random"):
        return AmcDDPG(env, steps, episodes, seed, cold_start, learns=name == "ddpg")
    common: dict[str, Any] = {"gamma": 1.0, "seed": seed, "device": "cpu"}
    if name == "ppo":
        size = PPO_EPISODES * steps
        policy = {"log_std_init": np.log(SIGMA_START)}
        return PPO(
            "MlpPolicy",
            env,
            n_steps=size,
            batch_size=size,
            gae_lambda=1.0,
            policy_kwargs=policy,
            **common,
        )
    return TD3(
        "MlpPolicy",
        env,
        buffer_size=steps * episodes,
        learning_starts=steps * round(WARM_UP * episodes),
        train_freq=(1, "episode"),
        gradient_steps=steps,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, SIGMA_START)),
        policy_kwargs={"net_arch": [64, 64]},
        **common,
    )


class _Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.outcomes: list[Outcome] = []
        self.actions: list[Any] = []

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, done, truncated, info = self.env.step(action)
        self.actions.append(action.tolist())
        if done:
            self.outcomes.append(Outcome(float(reward), dict(info), False, self.actions))
            self.actions = []
        return observation, reward, done, truncated, info
