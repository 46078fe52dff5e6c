"""The environment, on a real network and on problems small enough to solve by enumeration."""

import copy
import itertools
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO
from stable_baselines3.common import env_checker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch.utils.flop_counter import FlopCounterMode

from amc import AmcError
from amc.envs.allocation import lower_hull, sensitivity, spend, uniform
from amc.envs.problem import Decision, Problem, Score
from amc.envs.pruning import ChannelPruningEnv
from amc.envs.warm_start import AroundSensitivity

NAME = "amc:amc/ChannelPruning-v0"


@pytest.fixture(scope="module")
def env(tiny_net, tiny_images):
    options = {"flops": 0.5, "device": "cpu", "render_mode": None}
    return gymnasium.make(NAME, model=tiny_net, data=tiny_images[:128], **options)


def play(env, actions, seed=0):
    """The observations, the rewards and the last info."""
    observations, rewards, ends = [env.reset(seed=seed)[0]], [], []
    for action in actions:
        observation, reward, terminated, truncated, info = env.step(np.array([action], np.float32))
        assert not truncated
        observations.append(observation)
        rewards.append(reward)
        ends.append(terminated)
    assert ends == [False] * (len(actions) - 1) + [True]
    return np.array(observations), rewards, info


def flops_of(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 8, 8))
    return counter.get_total_flops() // 2


@pytest.mark.filterwarnings("ignore:We recommend you to use a symmetric")
def test_it_passes_both_checkers(env):
    check_env(env.unwrapped)
    env_checker.check_env(env)
    env_checker.check_env(AroundSensitivity(env))


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_both_libraries_vectorise_it(env, tiny_net, tiny_images):
    options = {"model": tiny_net, "data": tiny_images[:128], "flops": 0.5, "device": "cpu"}
    expected = [play(env, [0.5] * 3, seed)[1][-1] for seed in (0, 1)]
    gymnasiums = gymnasium.make_vec(NAME, 2, render_mode=None, **options)
    gymnasiums.reset(seed=0)
    sb3s = make_vec_env(NAME, 2, seed=0, env_kwargs=options)
    sb3s.reset()
    for envs in (gymnasiums, sb3s):
        *_, last = (envs.step(np.full((2, 1), 0.5, np.float32)) for _ in range(3))
        assert last[1] == pytest.approx(expected) and last[2].all()
        assert envs.render_mode is None


@pytest.mark.parametrize(
    ("name", "message"),
    [("flop", "no option 'flop'; did you mean flops\\?$"), ("recover", "no option 'recover'$")],
)
def test_an_unknown_option_is_named(name, message, env, tiny_net):
    with pytest.raises(AmcError, match=message):
        gymnasium.make(NAME, model=tiny_net, **{name: 1})
    with pytest.raises(AmcError, match=f"takes no {name}"):
        gymnasium.make(NAME, model=env.unwrapped.problem, **{name: 1})


def test_any_actions_meet_the_budget_and_earn_the_papers_reward(env, tiny_net):
    draws = np.random.default_rng(0).random((12, 3))
    for actions in [*draws, (0, 0, 0), (1, 1, 1), (-5, 7, 0)]:
        observations, rewards, info = play(env, actions)
        model = env.unwrapped.problem.build(info["widths"])
        assert info["widths"] == [block[0].out_channels for block in model[:3]]
        assert info["flops"] == flops_of(model)
        assert info["flops"] <= 0.5 * flops_of(tiny_net)
        assert observations.min() >= 0 and observations.max() <= 1
        assert 0 < info["error"] < 1 and 0 <= info["accuracy"] <= 1
        assert rewards == [0, 0, pytest.approx(-info["error"] * math.log(info["flops"]))]


def test_the_observation_is_the_papers(env, tiny_net):
    observations, *_ = play(env, [0.5, 0.26, 0])
    layers = np.array([3 * 16 * 9 * 64, 16 * 16 * 9 * 64, 16 * 32 * 16, 32 * 10])
    assert layers.sum() == flops_of(tiny_net)
    touched = layers[:-1] + layers[1:]
    removed = [0, touched[0] / 2, layers @ [1 / 2, 1 - 1 / 2 * 3 / 4, 1 / 4, 0]]
    features = {
        "t": [0, 0.5, 1],
        "n": [0.5, 0.5, 1],
        "c": [3 / 16, 1, 1],
        "h": [1, 1, 1],
        "w": [1, 1, 1],
        "stride": [0.5, 0.5, 1],
        "k": [1, 1, 1 / 3],
        "touched": touched / layers.sum(),
        "removed": removed / layers.sum(),
        "later": [touched[t + 1 :].sum() / touched.sum() for t in range(3)],
        "previous": [0, 0.5, 0.25],
    }
    np.testing.assert_allclose(observations[:3].T, list(features.values()), atol=1e-6)


def test_a_seed_repeats_an_episode(env):
    errors = [play(env, [0.3, 0.3, 0.3], seed)[2]["error"] for seed in 2 * list(range(4))]
    assert errors[:4] == errors[4:]


def test_the_error_tells_a_ruined_model_from_a_whole_one(env):
    problem = env.unwrapped.problem
    whole, ruined = (
        problem.score(p, np.random.default_rng(0)) for p in (problem.full, problem.floor)
    )
    assert whole.error < 0.02 and ruined.error > 0.1
    assert whole.accuracy == 1 > ruined.accuracy


def test_misuse_is_refused(env):
    env.reset()
    with pytest.raises(ValueError, match="NaN"):
        env.step(np.array([np.nan], np.float32))
    play(env, [0, 0, 0])
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(np.zeros(1, np.float32))


def test_a_stock_agent_trains_on_it(env):
    agent = PPO("MlpPolicy", env, n_steps=6, batch_size=6, n_epochs=1, seed=0, device="cpu")
    agent.set_logger(Logger(None, []))
    before = agent.policy.parameters_to_vector()
    agent.learn(12)
    assert [episode["l"] for episode in agent.ep_info_buffer] == [3] * 4
    assert not np.array_equal(agent.policy.parameters_to_vector(), before)


WIDTHS = np.arange(1, 9)


def separable(budget, prices=(1, 1, 1), fragility=(1, 5.3, 29)):
    """Linear costs and convex losses. At equal prices, cutting greedily is optimal."""
    decisions = [
        Decision(str(i), WIDTHS, f * (8 / WIDTHS - 1), (1,) * 6, 8 * price)
        for i, (f, price) in enumerate(zip(fragility, prices, strict=True))
    ]
    return Problem(decisions, lambda policy: policy @ prices, budget, lambda *_: Score(0.5, 0.5))


def loss(problem, policy):
    return sum(d.losses[width - 1] for d, width in zip(problem.decisions, policy, strict=True))


@pytest.mark.parametrize("budget", [3, 7, 12, 17, 23])
def test_the_sensitivity_rule_finds_the_optimum_and_zero_actions_follow_it(budget):
    problem = separable(budget)
    legal = [policy for policy in itertools.product(WIDTHS, repeat=3) if sum(policy) <= budget]
    best = list(min(legal, key=lambda policy: loss(problem, policy)))
    assert sensitivity(problem).tolist() == best
    assert play(AroundSensitivity(ChannelPruningEnv(problem)), [0, 0, 0])[2]["widths"] == best


def test_the_rule_cuts_where_a_cut_saves_most():
    widths = sensitivity(separable(60, prices=(1, 10, 1), fragility=(1, 1, 1)))
    assert widths[1] < min(widths[0], widths[2])


@pytest.mark.parametrize("seed", range(5))
def test_the_lower_hull_is_the_lowest_chord_at_each_cost(seed):
    random = np.random.default_rng(seed)
    costs, losses = random.integers(1, 9, 1 + 3 * seed).cumsum(), random.random(1 + 3 * seed)
    lowest = losses.copy()
    for a, b, c in itertools.combinations(range(len(costs)), 3):
        lowest[b] = min(lowest[b], np.interp(costs[b], costs[[a, c]], losses[[a, c]]))
    assert lower_hull(costs, losses) == pytest.approx(lowest)


def test_uniform_keeps_the_same_fraction_whatever_the_losses():
    assert uniform(separable(12)).tolist() == [4, 4, 4]


@pytest.mark.parametrize("budget", [11, 30, 61, 87])
def test_no_budget_is_left_that_could_buy_a_channel(budget):
    problem = separable(budget, prices=(7, 1, 3))
    for policy in sensitivity(problem), uniform(problem), spend(problem, problem.floor):
        assert problem.cost(policy) <= budget
        assert all(problem.cost(p) > budget for p in policy + np.eye(3, dtype=int) if p.max() <= 8)


def test_an_action_is_raised_only_as_far_as_the_budget_needs():
    observations, _, info = play(ChannelPruningEnv(separable(12)), [0, 0, 0])
    assert info["widths"] == [8, 3, 1]
    assert observations[1:, 10].tolist() == [0, 5 / 8, 7 / 8]


def test_a_correction_moves_its_group_and_later_ones_make_up_for_it():
    env = AroundSensitivity(ChannelPruningEnv(separable(12, fragility=(1, 1.1, 1.2))))
    spared, rule, cut = (play(env, [action, 0, 0])[2]["widths"] for action in (-1, 0, 1))
    assert spared[0] > rule[0] > cut[0]
    assert sum(spared) == sum(rule) == sum(cut) == 12


def test_the_rule_beats_uniform_widths_on_a_network_with_a_redundant_layer(tiny_net, tiny_images):
    model = copy.deepcopy(tiny_net).requires_grad_(False)
    model[1][1].bias[4:] = -100
    env = gymnasium.make(NAME, model=model, data=tiny_images[:64], flops=0.4, device="cpu")
    problem = env.unwrapped.problem
    ruled, even = (problem.build(rule(problem))(tiny_images) for rule in (sensitivity, uniform))
    expected = model(tiny_images)
    assert (ruled - expected).norm() < 0.2 * (even - expected).norm()
