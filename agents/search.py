"""Let any of the learning agents play, and note what it tried."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from amc import parallel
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
    make_env: Callable[[], Env],
    steps: int,
    episodes: int,
    seed: int,
    cold_start: bool,
    log: Path | None = None,
) -> Generator[Outcome, None, None]:
    """Play `episodes` episodes of `steps` steps, and a few greedy ones late in the search.

    Each process plays one episode a round, and all learn from all. With `log`, SB3's logger
    writes to that folder for TensorBoard.
    """
    envs, size = [make_env() for _ in range(parallel.size())], parallel.size()
    shared, env = _SharedEnvs(envs, steps), envs[parallel.rank()]
    agent = _make(name, shared, steps, math.ceil(episodes / size) * size, seed, cold_start)
    # Without a logger, each `learn` would leave a temporary folder.
    with closing(configure(str(log), ["tensorboard"]) if log else Logger(None, [])) as logger:
        agent.set_logger(logger)
        for played in range(1, episodes + 1):
            if not shared.outcomes:
                with torch.enable_grad():
                    agent.learn(steps * size, reset_num_timesteps=False)
            outcome = shared.outcomes.pop(0)
            for key, value in {**outcome.info, "reward": outcome.reward}.items():
                if isinstance(value, int | float):
                    logger.record(f"search/{key}", value)
            logger.dump(played * steps)
            yield outcome
            if played in greedy_after(episodes):
                yield parallel.broadcast(play_greedily(agent, env))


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
    name: str, env: VecEnv, steps: int, episodes: int, seed: int, cold_start: bool
) -> BaseAlgorithm:
    if name in ("ddpg", "random"):
        return AmcDDPG(env, steps, episodes, seed, cold_start, learns=name == "ddpg")
    common: dict[str, Any] = {"gamma": 1.0, "seed": seed, "device": "cpu"}
    if name == "ppo":
        size = math.ceil(PPO_EPISODES / env.num_envs) * steps
        policy = {"log_std_init": np.log(SIGMA_START)}
        return PPO(
            "MlpPolicy",
            env,
            n_steps=size,
            batch_size=size * env.num_envs,
            gae_lambda=1.0,
            policy_kwargs=policy,
            **common,
        )
    return TD3(
        "MlpPolicy",
        env,
        buffer_size=steps * episodes,
        learning_starts=steps * round(WARM_UP * episodes),
        train_freq=steps,
        gradient_steps=steps * env.num_envs,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, SIGMA_START)),
        policy_kwargs={"net_arch": [64, 64]},
        **common,
    )


class _SharedEnvs(DummyVecEnv):
    """An env for each process. It notes each episode's outcome.

    Only an episode's last step is slow. So every process steps all the envs until then, and waits
    for the others just once an episode.
    """

    def __init__(self, envs: Sequence[Env], steps: int) -> None:
        own = parallel.rank()
        super().__init__([partial(_Played, env, steps, i == own) for i, env in enumerate(envs)])
        self.outcomes: list[Outcome] = []

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = super().step_wait()
        if dones.all():
            infos = parallel.gather(infos[parallel.rank()])
            self.outcomes += (outcomes := [info["outcome"] for info in infos])
            rewards[:] = [outcome.reward for outcome in outcomes]
        return observations, rewards, dones, infos


class _Played(Monitor[Any, Any]):
    """Its last info holds the `Outcome`. Unless it is `own`, it leaves out the last step."""

    def __init__(self, env: Env, steps: int, own: bool) -> None:
        super().__init__(env)
        self.steps, self.own, self.actions = steps, own, list[list[float]]()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        actions = [*self.actions, action.tolist()]
        self.actions = actions * (len(actions) < self.steps)
        if not (self.actions or self.own):
            return None, 0.0, True, False, {}
        observation, reward, done, truncated, info = super().step(action)
        if done:
            found = {key: value for key, value in info.items() if key != "episode"}
            info = info | {"outcome": Outcome(float(reward), found, False, actions)}
        return observation, reward, done, truncated, info
