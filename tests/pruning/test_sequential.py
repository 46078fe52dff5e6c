"""The refit in sequence: harmless on a whole model, and a gain on a lightly cut one."""

import pytest
import torch
from support.networks import conv_bn
from support.oracle import fit_statistics
from support.pruners import pruner_for, relative_error
from torch import nn


class Block(nn.Module):
    def __init__(self, add):
        super().__init__()
        self.add = add
        self.branch = nn.Sequential(
            conv_bn(8, 16, 3), nn.Conv2d(16, 8, 3, padding=1), nn.BatchNorm2d(8)
        )

    def forward(self, x):
        return self.add(x, self.branch(x)).relu()


ADDITIONS = {
    "branch first": lambda x, y: y + x,
    "shortcut first": lambda x, y: x + y,
    "in place": lambda x, y: y.add_(x),
    "function": torch.add,
}


@pytest.fixture(params=ADDITIONS)
def residual(request):
    torch.manual_seed(0)
    images = torch.randn(128, 8, 8, 8)
    model = nn.Sequential(*(Block(ADDITIONS[request.param]) for _ in range(4)))
    return pruner_for(fit_statistics(model, images), images[:64]), images[:64], images[64:]


def test_a_whole_model_is_left_as_it_is(residual):
    pruner, images, unseen = residual
    whole = pruner.pruned_in_sequence([16] * 4, images)
    assert relative_error(whole(unseen), pruner.model(unseen)) < 1e-8


def test_later_branches_mend_the_error_of_an_earlier_one(residual):
    pruner, images, unseen = residual
    widths, expected = [4, 16, 16, 16], pruner.model(unseen)
    plain, mended = pruner.pruned(widths), pruner.pruned_in_sequence(widths, images)
    assert relative_error(mended(unseen), expected) < 0.9 * relative_error(plain(unseen), expected)
