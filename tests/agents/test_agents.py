"""The agents, on a toy problem whose optimum is known."""

from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from amc.agents import ddpg
from amc.agents.ddpg import AmcDDPG
from amc.agents.search import search

TARGETS = np.array([0.75, 0.25, 0.7, 0.3])
STEPS = len(TARGETS)


class Darts(gymnasium.Env):
    """Each step has a best action. One noisy reward at the end tells how near they all were."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self):
        self.action_space = spaces.Box(0, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions = []
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action.item())
        observation = np.array([min(len(self.actions) / (STEPS - 1), 1)], np.float32)
        if len(self.actions) < STEPS:
            return observation, 0.0, False, False, {}
        reward = self.np_random.normal(-5, 0.01) - np.square(self.actions - TARGETS).sum()
        return observation, reward, True, False, {"actions": self.actions}


def played(name, episodes, seed=0, cold_start=False):
    """The actions of the exploring episodes, and of the greedy ones."""
    outcomes = list(search(name, Darts, STEPS, episodes, seed, cold_start))
    return [np.array([o.info["actions"] for o in outcomes if o.greedy == g]) for g in (False, True)]


def agent_for(episodes):
    agent = AmcDDPG(Darts(), STEPS, episodes)
    agent.set_logger(Logger(None, []))
    return agent


@pytest.mark.parametrize("cold_start", [False, True])
def test_ddpg_finds_the_optimum(cold_start):
    _, greedy = played("ddpg", 60, cold_start=cold_start)
    assert np.square(greedy[-1] - TARGETS).sum() < 0.3 * np.square(0.5 - TARGETS).sum()


@pytest.mark.parametrize("name", ["ddpg", "random", "ppo", "td3"])
def test_every_agent_plays_its_episodes_and_a_seed_repeats_them(name):
    (first, greedy), (again, _), (other, _) = (played(name, 6, seed) for seed in (1, 1, 2))
    assert first.shape == (6, STEPS) and len(greedy)
    assert first.min() >= 0 and first.max() <= 1
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("name", ["ddpg", "ppo", "td3"])
def test_one_episode_is_enough_to_run(name):
    explored, greedy = played(name, 1)
    assert len(explored) == 1 and np.isfinite(greedy).all()


def test_random_is_ddpg_without_the_learning():
    (learning, learnt), (random, unlearnt) = played("ddpg", 12), played("random", 12)
    assert np.array_equal(learning[0], random[0])
    assert (unlearnt == 0.5).all() and (learnt != 0.5).any()


def test_exploration_is_centred_on_the_start_and_decays():
    actions, _ = played("random", 200)
    assert actions.mean() == pytest.approx(0.5, abs=0.03)
    assert actions[-50:].std() < 0.85 * actions[:50].std()


def test_exploration_is_a_truncated_normal_and_not_a_clipped_one(monkeypatch):
    monkeypatch.setattr(AmcDDPG, "sigma", 1.0)
    actions = 2 * played("random", 150)[0] - 1
    expected = torch.nn.init.trunc_normal_(
        torch.empty(100_000), a=-1, b=1, generator=torch.Generator().manual_seed(0)
    )
    assert abs(actions).max() < 1
    assert actions.std() == pytest.approx(float(expected.std()), abs=0.03)


def test_a_cold_start_warms_up_on_uniform_actions():
    actions, _ = played("random", 150, cold_start=True)
    np.testing.assert_allclose(np.quantile(actions, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.05)


def test_the_two_learning_rates_survive_training():
    agent = agent_for(4).learn(4 * STEPS)
    assert agent.critic.optimizer.state, "it has not trained"
    rates = [net.optimizer.param_groups[0]["lr"] for net in (agent.actor, agent.critic)]
    assert rates == [ddpg.ACTOR_LEARNING_RATE, ddpg.CRITIC_LEARNING_RATE] and rates[0] < rates[1]


@pytest.mark.parametrize("method", ["_sample_action", "_update_learning_rate"])
def test_stable_baselines_still_calls_the_private_methods_that_we_override(method):
    agent = agent_for(4)
    with patch.object(agent, method, wraps=getattr(agent, method)) as spy:
        agent.learn(4 * STEPS)
    spy.assert_called()
