"""Budgets of parameters and latency, several at once, a drop, and the input's resolution."""

import itertools
import json
import math
import re
from dataclasses import asdict, replace

import gymnasium
import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession
from PIL import Image
from support.networks import classifier, conv_bn
from support.oracle import fit_statistics, simulate
from support.runs import flops_of, prune, run_with, same_weights
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

import amc
from amc.cost import latency
from amc.cost.latency import profiling
from amc.cost.model import as_one
from amc.data.resizing import resized
from amc.model.kinds import Classes
from amc.model.task import Task
from amc.progress import Progress
from amc.pruning.evaluator import Chunk
from amc.settings import Limit
from amc.workflows import latency as speed
from amc.workflows import pruner
from amc.workflows.evaluate import evaluate
from amc.workflows.max_drop import Comparison

pytestmark = pytest.mark.usefixtures("short_plans")


def params_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.fixture
def images(tiny_images):
    return tiny_images[:64]


@pytest.mark.parametrize(
    ("kind", "given", "amount"),
    [
        ("flops", 0.5, 500),
        ("flops", np.float32(0.25), 250),
        ("flops", "12.5 %", 125),
        ("flops", "150M", 150_000_000),
        ("flops", 1.5e8, 150_000_000),
        ("params", "1.2k", 1200),
        ("latency", "8ms", 8_000_000),
        ("latency", "0.5s", 500_000_000),
        ("latency", "60%", 600),
    ],
)
def test_budgets_as_people_write_them(kind, given, amount):
    assert Limit.read(kind, given).of(1000) == amount
    assert amc.Settings(**{kind: given}).budgets()[0][kind].of(1000) == amount


@pytest.mark.parametrize("given", [0, 1, 50, -0.5, math.nan, math.inf, "100%", "0M", "8ms", "", []])
def test_what_is_no_budget_is_refused(given):
    with pytest.raises(amc.AmcError, match="flops"):
        amc.Settings(flops=given)


def test_joint_cost_is_within_its_limit_just_when_every_cost_is():
    class Linear:
        def __init__(self, *prices):
            self.touched = np.array(prices)

        def __call__(self, widths):
            return np.asarray(widths) @ self.touched

    costs, limits = {"a": Linear(7, 1, 3), "b": Linear(1, 90, 20)}, {"a": 41, "b": 400}
    cost, limit = as_one(costs, limits)
    policies = np.array(list(itertools.product(range(1, 9), repeat=3)))
    legal = (costs["a"](policies) <= 41) & (costs["b"](policies) <= 400)
    assert np.array_equal(cost(policies) <= limit, legal)
    assert all((cost(policies + step) >= cost(policies)).all() for step in np.eye(3, dtype=int))


@pytest.mark.parametrize("budget", [{"params": "2k"}, {"params": 0.4, "flops": "40%"}])
def test_parameters_alone_and_with_flops(budget, tiny_net, images):
    result = prune(tiny_net, images, agent="ddpg", episodes=3, recover=False, **budget)
    limits = {"params": 2000, "flops": math.inf}
    if "flops" in budget:
        limits = {"params": 0.4 * params_of(tiny_net), "flops": 0.4 * flops_of(tiny_net, images)}
    shares = (
        params_of(result.model) / limits["params"],
        flops_of(result.model, images) / limits["flops"],
    )
    assert 0.9 < max(shares) <= 1
    assert "resolution" not in result.summary.models


@pytest.fixture
def device(monkeypatch):
    """A runtime that is fast at multiples of 4 channels. `surprise` is time that probes miss."""

    def time_together(runtime, forward, models, progress):
        seconds = {name: simulate(*pair, block=4) for name, pair in models.items()}
        return {
            name: s * (device.surprise if name == "pruned" else 1) for name, s in seconds.items()
        }

    device.surprise = 1
    for module in (profiling, speed):
        monkeypatch.setattr(module, "time_together", time_together)
    return device


@pytest.fixture(scope="module")
def wide(tiny_images):
    """Big enough that its channels, not its calls, take the time."""
    torch.manual_seed(0)
    inputs = F.interpolate(tiny_images[:64], 16)
    body = conv_bn(3, 32, 3), conv_bn(32, 48, 3, 2), conv_bn(48, 64, 1)
    return fit_statistics(classifier(*body, features=64), inputs), inputs


@pytest.mark.parametrize("surprise", [1, 1.2, 0.85])
def test_a_latency_budget_is_confirmed_by_timing(surprise, wide, device):
    (model, inputs), device.surprise = wide, surprise
    result = prune(model, inputs, latency=0.6, recover=False)
    share = surprise * simulate(result.model, inputs[:2], 4) / simulate(model, inputs[:2], 4)
    assert 0.54 < share <= 0.6
    assert all(kept % 4 == 0 for kept, _ in result.summary.widths.values())


def test_a_latency_in_milliseconds(wide, device):
    model, inputs = wide
    limit = 0.5 * simulate(model, inputs[:2], 4)
    result = prune(model, inputs, latency=f"{limit * 1e3}ms", recover=False)
    assert result.summary.final.latency == simulate(result.model, inputs[:2], 4)
    assert 0.9 * limit < result.summary.final.latency <= limit


@pytest.mark.parametrize("kind", ["params", "latency"])
def test_a_budget_out_of_reach_is_refused_with_a_floor(kind, wide, device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(pruner, "calibrate")
        with pytest.raises(amc.AmcError, match=f"{kind} 0.0001 is out of reach") as refusal:
            prune(*wide, **{kind: 0.0001})
        with pytest.raises(amc.AmcError, match="already meets"):
            prune(*wide, **{kind: "1G" if kind == "params" else "1s"})
    floor = float(str(refusal.value).split()[-1])
    assert params_of(prune(*wide, **{kind: floor}, recover=False).model) < params_of(wide[0]) / 10


@pytest.mark.parametrize("reward", ["params", "mnasnet"])
def test_the_other_rewards(reward, wide, device):
    model, inputs = wide
    options = {"latency": "1ms" if reward == "params" else 0.7, "params": 0.8, "reward": reward}
    env = gymnasium.make("amc:amc/ChannelPruning-v0", model=model, data=inputs, **options)
    env.reset(seed=0)
    *_, (_, found, done, _, info) = (env.step(np.array([0.3], np.float32)) for _ in range(3))
    pruned = env.unwrapped.problem.build(info["widths"])
    share = simulate(pruned, inputs[:2], 4) / simulate(model, inputs[:2], 4)
    expected = {
        "params": -info["error"] * math.log(params_of(pruned)),
        "mnasnet": (1 - info["error"]) * (share / 0.7) ** -0.07,
    }
    assert done and found == pytest.approx(expected[reward], rel=0.005)


def test_a_run_is_really_timed_and_falls_back_to_pytorch(tiny_net, images, monkeypatch):
    monkeypatch.setattr(speed, "time_together", latency.time_together)
    summary = prune(tiny_net, images, recover=False).summary
    assert summary.runtime == "ONNX Runtime, 1 thread, batch 1"
    assert summary.final.latency > 0 and summary.models["original"].latency > 0

    def refuse(*_):
        raise amc.AmcError("no such operator")

    monkeypatch.setattr(latency.runtimes, "to_onnx", refuse)
    summary = prune(tiny_net, images, recover=False, batch=2).summary
    assert summary.runtime == "PyTorch, 1 thread, batch 2" and summary.final.latency > 0


def test_several_budgets_share_one_calibration_and_one_search(tiny_net, images, monkeypatch):
    phases, progress = [], Progress()
    progress.track = lambda items, phase, total=None: phases.append(phase) or iter(items)
    settings = amc.Settings(flops=[0.7, 0.2, 0.4], episodes=4, recover=False, device="cpu")
    results = run_with(progress, tiny_net, images, settings)
    assert phases.count("calibrate") == phases.count("search") == 1
    for result, budget in zip(results, (0.7, 0.2, 0.4), strict=True):
        assert 0.7 * budget < flops_of(result.model, images) / flops_of(tiny_net, images) <= budget
        assert result.summary.curve["AMC"] == [each.summary.final for each in results]
    alone = prune(tiny_net, images, flops=[0.4], agent="ddpg", episodes=4, recover=False)
    assert same_weights(alone[0].model, results[2].model)


@pytest.fixture(scope="module")
def labelled(tiny_net):
    """One label in five is not the original's answer."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(4000, 3, 8, 8, generator=generator)
    x += 2 * torch.randn(4000, 3, 1, 1, generator=generator)
    y = tiny_net(x).argmax(1)
    y[::5] = torch.randint(10, (800,), generator=generator)
    return x, y


def test_max_drop_holds_on_unseen_samples_and_more_of_it_buys_a_smaller_model(tiny_net, labelled):
    (x, y), flops = labelled, []
    data, test = TensorDataset(x[:1000], y[:1000]), TensorDataset(x[1000:], y[1000:])
    for allowed in (15, 25):
        result = prune(tiny_net, data, test_data=test, max_drop=allowed, recover=False)
        hits = [(m(x[1000:]).argmax(1) == y[1000:]).double() for m in (tiny_net, result.model)]
        lost, drop = 100 * (hits[0] - hits[1]), result.summary.drop
        assert 0.5 * allowed < lost.mean() < allowed + 1
        assert drop.points == pytest.approx(float(lost.mean()), abs=0.1)
        assert drop.high - drop.points == pytest.approx(1.96 * lost.std() / 3000**0.5, rel=0.25)
        assert (drop.enough is None) == (drop.high - drop.points < 1.02)
        flops.append(flops_of(result.model, x[:1]))
    assert flops[1] < flops[0] < flops_of(tiny_net, x[:1])


def test_max_drop_takes_a_smaller_input_where_that_loses_nothing(tiny_images):
    torch.manual_seed(0)
    inputs = tiny_images.mean((2, 3), True).expand(-1, -1, 16, 16).clone()
    model = fit_statistics(classifier(conv_bn(3, 16), conv_bn(16, 16), features=16), inputs)
    result = prune(model, inputs, max_drop=3, resolution="auto", recover=False)
    assert result.summary.final.flops < 0.15 * flops_of(model, inputs)
    assert result.summary.drop.points <= 5


def test_a_drop_that_cannot_be_shown_still_gives_a_model(tiny_net, images, tmp_path):
    result = prune(tiny_net, images, max_drop=1e-4, recover=False)
    drop = result.summary.drop
    assert 0 <= drop.low <= drop.points < drop.high <= 100 and drop.enough > 100
    assert "samples would narrow it" in (result.save(tmp_path) / "report.html").read_text("utf-8")


def test_the_interval_covers_the_true_drop():
    rng, task, right = np.random.default_rng(0), Task(None, Classes()), torch.eye(2)[[0] * 8]
    chunk, covered = Chunk((None, torch.zeros(8, dtype=torch.long)), right), []
    for _ in range(100):
        results = [(torch.eye(2)[(rng.random(8) < 0.05) * 1], chunk) for _ in range(25)]
        found = Comparison.of(task, results)
        covered.append(abs(found.points - 5) <= 1.96 * found.error)
    assert 0.88 <= np.mean(covered) < 1


def test_max_drop_needs_real_samples_and_a_score(tiny_net, images):
    with pytest.raises(amc.AmcError, match="--data"):
        prune(tiny_net, None, input_size=8, max_drop=3)
    with pytest.raises(amc.AmcError, match="score of its own"):
        prune(tiny_net[:2], images, max_drop=3)


def test_images_are_resized_as_pillow_would():
    pixels = np.random.default_rng(0).random((28, 42), np.float32)
    expected = np.array(Image.fromarray(pixels).resize((30, 20), Image.Resampling.BICUBIC))
    x, label = resized((torch.tensor(pixels)[None, None], torch.ones(1)), (20, 30))
    np.testing.assert_allclose(x[0, 0], expected, atol=1e-5)
    assert label.tolist() == [1]


def test_the_summary_shows_what_resolution_alone_scores(wide):
    model, inputs = wide
    data = inputs.flip(3), model(inputs.flip(3)).argmax(1)
    alone = prune(model, data, test_data=inputs, recover=False).summary.models["resolution"]
    fits = [
        n
        for n in range(4, 16)
        if flops_of(model, inputs[:1, :, :n, :n]) <= flops_of(model, inputs) / 2
    ]
    assert alone.resolution == [fits[-1]] * 2
    small = resized(inputs, (fits[-1],) * 2)
    assert alone.flops == flops_of(model, small)
    assert alone.agreement == (model(small).argmax(1) == model(inputs).argmax(1)).float().mean()


def test_a_smaller_input_does_not_change_how_confident_the_model_is():
    torch.manual_seed(0)
    inputs = torch.randn(128, 3, 16, 16) * torch.rand(128, 3, 1, 1)
    model = classifier(conv_bn(3, 16), features=16).eval()
    model[0][1].running_var.fill_(0.01)
    small = resized(inputs, (12, 12))
    data = inputs, model(inputs).argmax(1)
    pruned = prune(model, data, flops=0.6, resolution=12, recover=False).model
    found, untouched, wanted = (
        y.std(1).mean() for y in (pruned(small), model(small), model(inputs))
    )
    assert abs(found / wanted - 1) < 0.05 < 0.2 < abs(untouched / wanted - 1)


def test_a_fixed_resolution_goes_into_the_checkpoint_and_its_exports(wide, tmp_path):
    model, inputs = wide
    options = {"input_size": 16, "mean": 0, "std": 1, "test_data": inputs}
    result = prune(model, inputs.flip(3), flops=0.3, resolution=12, **options)
    small, run = resized(inputs, (12, 12)), result.save(tmp_path / "run")
    assert 0.25 < flops_of(result.model, small) / flops_of(model, inputs) <= 0.3
    assert result.resolution == [12, 12]
    assert json.loads((run / "manifest.json").read_text())["preprocessing"]["input_size"] == [
        3,
        12,
        12,
    ]

    again = evaluate(run, inputs, model, device="cpu").models
    assert again["original"].flops == flops_of(model, inputs)
    expected = asdict(replace(result.summary.final, latency=None))
    assert tree_leaves(asdict(again["pruned"])) == pytest.approx(tree_leaves(expected))
    [file] = amc.export(run, model=model, formats=["onnx"])
    [found] = InferenceSession(str(file.path)).run(None, {"input": small.numpy()})
    torch.testing.assert_close(torch.tensor(found), result.model(small), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("detail", [False, True])
def test_auto_shrinks_the_input_only_where_the_model_does_not_need_its_detail(detail):
    """Its channels are all different, or else all copies of a few."""
    torch.manual_seed(0)
    inputs = torch.randn(128, 3, 16, 16) * torch.rand(128, 3, 1, 1) * 3
    inputs = inputs if detail else inputs.mean((2, 3), True).expand_as(inputs) * 16
    model = classifier(conv_bn(3, 32), conv_bn(32, 32), features=32)
    for block in model[:2] if detail else ():
        block[0].weight.data = block[0].weight.data[torch.arange(32) % 8]
    model = fit_statistics(model, inputs)
    result = prune(model, inputs, flops=0.25, resolution="auto", recover=False)
    assert (result.resolution is None) == detail
    assert (
        flops_of(result.model, resized(inputs, result.resolution and tuple(result.resolution)))
        <= flops_of(model, inputs) / 4
    )


@pytest.mark.parametrize(
    ("model", "resolution", "cause"),
    [
        (
            nn.Sequential(conv_bn(3, 8), nn.Flatten(), nn.Linear(512, 4)),
            6,
            "not take inputs of 6×6",
        ),
        (nn.Sequential(conv_bn(3, 8), conv_bn(8, 2)), "auto", "other shapes"),
        (classifier(conv_bn(3, 8), features=8), 9, re.escape("above the original's 8×8")),
    ],
)
def test_a_resolution_that_the_model_cannot_take(model, resolution, cause, images):
    with pytest.raises(amc.AmcError, match=cause):
        prune(model, images, resolution=resolution)
