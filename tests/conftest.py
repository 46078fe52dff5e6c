"""A tiny classifier and its images, a user's folder, short runs, and a stand-in for the clock."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.networks import classifier, conv_bn
from support.oracle import fit_statistics
from support.project import NET

from amc.cli import main
from amc.envs.adapters import resolve
from amc.graph.flops import count_params
from amc.workflows import effort, latency
from amc.workflows.effort import make_plan


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session", autouse=True)
def a_nanosecond_a_parameter():
    """Really timing each run would take seconds, most of them to convert its models to ONNX."""

    def time_together(runtime, forward, models, progress):
        return {name: count_params(model) / 1e9 for name, (model, _) in models.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(latency, "time_together", time_together)
        yield


@pytest.fixture(scope="session")
def tiny_images():
    """Noise on a background of one colour, which survives pooling. The first 64 suffice to run."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(256, 3, 8, 8, generator=generator)
    return noise + 2 * torch.randn(256, 3, 1, 1, generator=generator)


@pytest.fixture(scope="session")
def tiny_net(tiny_images):
    """Three channel groups, and logits that differ enough for its classes to mean something."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        body = conv_bn(3, 16, 3), conv_bn(16, 16, 3), conv_bn(16, 32, 1, 2)
        model = fit_statistics(classifier(*body, features=32), tiny_images)
    with torch.no_grad():
        model[-1].weight *= 8
        model[-1].weight -= model[-1].weight.mean(0)  # as training with a softmax leaves them
        model[-1].bias -= model(tiny_images).mean(0)
    return model


@pytest.fixture
def short_plans(monkeypatch):
    """Twelve steps of recovery, and few synthetic images."""

    def plan(original, samples, *args):
        found = make_plan(original, samples or range(64), *args)
        return replace(found, recovery_steps=12, synthetic=0 if samples else 64)

    monkeypatch.setattr(effort, "make_plan", plan)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder: a model, its weights, and images labelled as it predicts them."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "net.py").write_text(NET)
    model = resolve(f"{folder}/net.py:build").build().eval()
    pixels = np.random.default_rng(0).integers(256, size=(256, 8, 8, 3), dtype=np.uint8)
    inputs = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    torch.save(fit_statistics(model, inputs).state_dict(), folder / "other.pt")
    model[-1].bias.data -= model(inputs).mean(0).detach()
    torch.save(model.state_dict(), folder / "weights.pt")
    labels = model(inputs).argmax(1)
    np.savez(folder / "data.npz", x=pixels[:128], y=labels[:128].numpy())
    np.savez(folder / "test.npz", x=pixels[128:], y=labels[128:].numpy())
    (folder / "empty").mkdir()
    return folder, inputs[128:], labels[128:]


@pytest.fixture
def cli(project, capsys, monkeypatch):
    monkeypatch.chdir(project[0])

    def call(line):
        status = main(shlex.split(line))
        return status, *capsys.readouterr()

    return call
