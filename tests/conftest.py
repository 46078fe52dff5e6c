"""A tiny classifier and its images, shared by the tests of the env, the training and the run."""

import pytest
import torch
from networks import classifier, conv_bn
from oracle import fit_statistics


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
        model[-1].bias -= model(tiny_images).mean(0)
    return model
