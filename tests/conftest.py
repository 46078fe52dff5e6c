"""A tiny classifier and its images, and a stand-in for the clock that times a run's models."""

import pytest
import torch
from support.networks import classifier, conv_bn
from support.oracle import fit_statistics

from amc.graph.flops import count_params
from amc.workflows import latency as speed


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session", autouse=True)
def a_nanosecond_a_parameter():
    """Really timing each run would take seconds, most of them to convert its models to ONNX."""

    def time_together(runtime, forward, models, progress, as_exported):
        return {name: count_params(model) / 1e9 for name, (model, _) in models.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speed, "time_together", time_together)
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
