"""A run that is given the wrong inputs stops, and one that falls short says so."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from support.networks import classifier, conv_bn
from support.oracle import simulate

import amc
from amc.cli import main
from amc.cost.latency import profiling
from amc.workflows import latency as speed
from amc.workflows.pruner import Pruner

QUICK = {"agent": "sensitivity", "recover": False}
NET = """
from support.networks import classifier, conv_bn
from torch import nn

def normed():
    return classifier(conv_bn(3, 16, 3), conv_bn(16, 16, 3), conv_bn(16, 32, 1, 2), features=32)

def plain():
    return classifier(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), features=32)
"""


@pytest.fixture
def train(tiny_net, tiny_images, tmp_path, monkeypatch, capsys):
    """`amc train` on files of the tiny network: its status, and all that it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    torch.save(tiny_net.state_dict(), "net.pt")
    np.savez("x.npz", x=tiny_images.numpy())
    np.savez("pixels.npz", x=tiny_images.numpy() / 10 + 0.5)

    def run(options):
        status = main(["train", "--agent", "sensitivity", "--no-recover", *options.split()])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.mark.parametrize("name", ["normed", "plain"])
def test_forgotten_weights(name, train):
    status, printed = train(f"--model net.py:{name} --data pixels.npz")
    assert status == 1 and "never trained: give --weights" in printed


def test_a_module_that_was_never_trained_is_no_result(tiny_images):
    summary = amc.prune(classifier(conv_bn(3, 16), features=16), tiny_images, **QUICK).summary
    assert "never trained" in summary.shortfall and summary.final.agreement is None


@pytest.mark.parametrize("role", ["data", "test_data"])
@pytest.mark.parametrize(("gain", "size"), [(255, "large"), (1 / 255, "small")])
def test_pixels_on_another_scale(role, gain, size, tiny_net, tiny_images):
    given = {"data": tiny_images[:128]} | {role: tiny_images[128:] * gain}
    with pytest.raises(amc.AmcError, match=rf"the {role[:4]}.* reaches 0.1 \d+ times as {size}"):
        amc.prune(tiny_net, **given, **QUICK)


def test_outputs_that_do_not_vary(tiny_net, tiny_images):
    model = copy.deepcopy(tiny_net)
    model[1][1].bias.data.fill_(-100)
    with pytest.raises(amc.AmcError, match="the same outputs for all of the data"):
        amc.prune(model, tiny_images, **QUICK)


def test_test_labels_are_checked_as_the_datas_are(tiny_net, tiny_images):
    test = tiny_images[128:], (tiny_net(tiny_images[128:]).argmax(1) + 1) % 10
    with pytest.raises(amc.AmcError, match=r"guessing among 10 classes.* on the test data"):
        amc.prune(tiny_net, tiny_images[:128], test_data=test, **QUICK)


@pytest.mark.parametrize(
    ("start", "stop", "source", "samples"),
    [(0, 128, "held-out", 8), (0, 256, "held-out", 8), (100, 256, "test", range(128, 137))],
)
def test_samples_that_the_run_used_are_never_reported(
    start, stop, source, samples, tiny_net, tiny_images
):
    test = tiny_images[start:stop].flip(0).clone()
    summary = amc.prune(tiny_net, tiny_images[:128], test_data=test, **QUICK).summary
    assert summary.measured_on == source and summary.overlap > 10
    assert summary.samples in np.ravel(samples)


def test_figures_that_few_or_synthetic_samples_cannot_carry_are_not_shown(train, tmp_path):
    _, printed = train("--model net.py:normed --weights net.pt --input-size 8 --out made-up")
    assert "agreement" not in printed and "divergence" not in printed
    models = json.loads((tmp_path / "made-up/results.json").read_text())["models"]
    assert {figures["agreement"] for figures in models.values()} == {None}
    assert "agreement" not in (tmp_path / "made-up/report.html").read_text("utf-8")
    _, printed = train("--model net.py:normed --weights net.pt --data x.npz")
    assert "too few to show agreement" in printed and "divergence" in printed


def test_a_model_at_chance_is_saved_and_says_so_first(train, tiny_net, tmp_path, monkeypatch):
    def forgetful(candidate, *_):
        model, steps = copy.deepcopy(candidate.model), 1
        model[-1].weight.data.zero_()
        return model, steps

    monkeypatch.setattr("amc.workflows.pruner.recover", forgetful)
    status, printed = train("--model net.py:normed --weights net.pt --data x.npz --out a --recover")
    assert status == 3 and "Ship" not in printed
    assert printed.index("Shortfall: The model has fallen to near chance") < printed.index("thop")
    [(key, text), *_] = json.loads((tmp_path / "a/results.json").read_text()).items()
    page = (tmp_path / "a/report.html").read_text("utf-8")
    assert key == "shortfall" and page.index(text) < page.index("<table")
    assert amc.load(tmp_path / "a", model=tiny_net)[-1].weight.abs().max() == 0


@pytest.mark.parametrize("stubborn", [0.4, 0.9])
def test_latency_is_cut_until_it_is_met_or_cannot_be(stubborn, tiny_net, tiny_images, monkeypatch):
    """A share of the time does not shrink with the pruned model, although it did in the probes."""
    whole = simulate(tiny_net, tiny_images[:2])

    def timing(fixed):
        return lambda runtime, forward, models, progress: {
            name: fixed * whole + (1 - fixed) * simulate(*pair) for name, pair in models.items()
        }

    monkeypatch.setattr(profiling, "time_together", timing(0))
    monkeypatch.setattr(speed, "time_together", timing(stubborn))
    summary = amc.prune(tiny_net, tiny_images, latency=0.8, **QUICK).summary
    met = summary.final.latency <= 0.8 * whole
    assert met == (stubborn < 0.8) == ("latency budget" not in (summary.shortfall or ""))


@pytest.mark.parametrize("passes_from", [0.9, 2])
def test_more_is_given_back_until_the_drop_is_met(passes_from, tiny_net, tiny_images, monkeypatch):
    """The models do far worse than the rule's promised, unless they keep nearly everything."""
    solve = Pruner.solve

    def disappointing(pruner, limits):
        found = solve(pruner, limits)
        if limits["flops"] < passes_from * pruner.costs.full["flops"]:
            found.candidate.model[-1].weight.data.neg_()
        return found

    monkeypatch.setattr(Pruner, "solve", disappointing)
    summary = amc.prune(tiny_net, tiny_images, max_drop=40, **QUICK).summary
    if passes_from < 1:
        assert summary.shortfall is None and summary.drop.points < 40
    else:
        assert "Even the lightest pruning was not shown to lose at most 40" in summary.shortfall


@pytest.mark.parametrize("first", ["", "--resolution 6"])
def test_a_run_is_pruned_again(first, train, tiny_net, tiny_images, tmp_path):
    own = "--model net.py:normed --data x.npz"
    assert train(f"{own} --weights net.pt --flops 0.4 --out once {first}")[0] == 0
    assert train(f"once {own} --flops 0.7 --out twice")[0] == 0
    once, twice = (
        json.loads((tmp_path / x / "results.json").read_text()) for x in ("once", "twice")
    )
    assert twice["models"]["pruned"]["flops"] <= 0.7 * once["models"]["pruned"]["flops"]
    shutil.rmtree(tmp_path / "once")
    kept = json.loads((tmp_path / "twice/manifest.json").read_text())["kept"]
    model = amc.load(tmp_path / "twice", model=tiny_net)
    for name, channels in kept.items():
        assert len(channels) == model.get_submodule(name).out_channels
    assert torch.equal(model[0][0].weight, tiny_net[0][0].weight[kept["0.0"]])
    tuned = amc.finetune(tmp_path / "twice", tiny_images, model=tiny_net, epochs=1)
    assert tuned.resolution == ([6, 6] if first else None)
    assert tuned.summary.models["pruned"].flops == twice["models"]["pruned"]["flops"]
