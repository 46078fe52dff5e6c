"""Every topology goes through `amc.prune`, with the default ranking, search and recovery."""

from dataclasses import replace

import pytest
import torch
from support.networks import NETWORKS
from support.oracle import fit_statistics
from support.topologies import FROZEN, PRUNED_THROUGH, timm_blocks
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import amc
from amc.workflows import effort
from amc.workflows.effort import make_plan

PRIMES = 7, 11, 13, 19, 37


@pytest.fixture(autouse=True)
def short_plans(monkeypatch):
    monkeypatch.setattr(
        effort, "make_plan", lambda *args: replace(make_plan(*args), recovery_steps=3)
    )
    torch.manual_seed(0)


@torch.no_grad()
def run(model, inputs):
    with FlopCounterMode(display=False) as counter:
        outputs = [y.flatten(1) for y in tree_leaves(model(inputs)) if y is not None]
    return torch.cat(outputs, 1), counter.get_total_flops()


def check(model, images, flops, error=0.5):
    """The budget is met, and on unseen images the error is under that share of the variance."""
    data, unseen = images[:64], images[64:128]
    result = amc.prune(fit_statistics(model, data), data, flops=flops, episodes=2, device="cpu")
    (found, cost), (wanted, full) = run(result.model, unseen), run(model, unseen)
    assert cost <= flops * full
    assert (found - wanted).square().mean() < error * wanted.var(0).mean()


@pytest.mark.parametrize("name", PRUNED_THROUGH)
def test_pruned_through_at_a_prime_width(name, tiny_images):
    n = PRIMES[sum(name.encode()) % len(PRIMES)]
    check(PRUNED_THROUGH[name](n), tiny_images[..., :4, :4], 0.8)


@pytest.mark.parametrize("name", FROZEN)
def test_partly_frozen(name, tiny_images):
    check(FROZEN[name][0](), tiny_images[..., :4, :4], 0.9)


@pytest.mark.parametrize("build", [*NETWORKS.values(), timm_blocks], ids=lambda f: f.__name__)
def test_published_blocks(build, tiny_images):
    check(build(), tiny_images, 0.8, error=0.8)  # random deep networks have little to spare
