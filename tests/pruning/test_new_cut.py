"""A new cut is one class and one entry in `CUTS`, even if it gives the model other layers."""

import numpy as np
import pytest
import torch
from support.networks import classifier, conv_bn
from support.oracle import fit_statistics
from support.runs import flops_of
from torch import nn
from torch.nn import functional as F

import amc
from amc.envs.problem import Decision
from amc.pruning.cuts import CUTS, Cut

POSITIONS, RANK = 64, 3


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Cheaper:
    """The earlier cuts' cost, less what one more decision saves when its size is 0."""

    def __init__(self, before, saved):
        self.before, self.saved = before, saved
        self.touched = np.append(before.touched, before.touched.max())

    def __call__(self, widths):
        widths = np.asarray(widths)
        return self.before(widths[..., :-1]) - (1 - widths[..., -1]) * self.saved(widths)


class Toy(Cut):
    """It has one decision: size 1 leaves the layer `WEIGHT`, and size 0 changes the model there."""

    STEP = "toy"

    def __init__(self, inputs, prepared):
        [layer] = (x for x in inputs.original.graph.layers if x.weight == self.WEIGHT)
        self.decisions = [Decision.of(self.STEP, layer, [0, 1], [1.0, 0.0])]

    def costs(self, before):
        return {
            "flops": Cheaper(before["flops"], lambda w: POSITIONS * self.weights_saved(w)),
            "params": Cheaper(before["params"], self.weights_saved),
        }

    def build(self, policy, before):
        if policy[0] == 0:
            self.change(before.model)
        return before


class DropBranch(Toy):
    WEIGHT = "1.0.weight"

    def weights_saved(self, widths):
        return 9 * widths[..., 0] ** 2

    def change(self, model):
        model[1] = nn.Identity()


class Factorise(Toy):
    WEIGHT = "2.0.weight"

    def weights_saved(self, widths):
        columns, rows = 9 * widths[..., 0], widths[..., 1]
        return np.maximum(columns * rows - RANK * (columns + rows), 0)

    def change(self, model):
        weight = model[2][0].weight.detach()
        rows, columns = weight.flatten(1).shape
        if RANK * (columns + rows) < columns * rows:
            basis = torch.linalg.svd(weight.flatten(1), full_matrices=False).U[:, :RANK]
            first = nn.Conv2d(weight.shape[1], RANK, 3, padding=1, bias=False)
            second = nn.Conv2d(RANK, rows, 1, bias=False)
            first.weight.data = torch.einsum("or,oihw->rihw", basis, weight)
            second.weight.data = basis[..., None, None].clone()
            model[2][0] = nn.Sequential(first, second).requires_grad_(False).eval()


@pytest.fixture
def model(tiny_images):
    """Its branch is weak, and the layer after it is nearly of low rank, so both cuts pay."""
    torch.manual_seed(0)
    branch = Residual(*conv_bn(13, 13, 3, relu=False))
    body = conv_bn(3, 13), branch, conv_bn(13, 19, 3), conv_bn(19, 37)
    model = classifier(*body, features=37)
    low_rank = torch.randn(19, RANK) @ torch.randn(RANK, 13 * 9)
    model[2][0].weight.data += low_rank.view(19, 13, 3, 3)
    fit_statistics(model, tiny_images)
    branch[1].weight.data.fill_(0.05)
    model[-1].weight.data *= 8
    model[-1].bias.data -= model(tiny_images).mean(0)
    return model.requires_grad_(False)


def outputs_of(model, name, images):
    found = []
    with model.get_submodule(name).register_forward_hook(lambda *x: found.append(x[-1])):
        model(images)
    return found[0]


@pytest.mark.parametrize("recover", [False, True])
@pytest.mark.parametrize("cut", [DropBranch, Factorise])
def test_a_toy_cut_is_searched_built_recalibrated_and_recovered(
    cut, recover, model, tiny_images, short_plans, monkeypatch
):
    monkeypatch.setitem(CUTS, "toy", cut)
    data, test = tiny_images[:128], tiny_images[128:]
    labelled = data, model(data).argmax(1)
    result = amc.prune(
        model, labelled, test_data=test, flops=0.25, episodes=4, recover=recover, device="cpu"
    )
    figures, pruned = result.summary.models, result.model

    assert cut.WEIGHT not in pruned.state_dict() and cut.WEIGHT in model.state_dict()
    assert [len(episode.widths) for episode in result.episodes] == [len(result.kept) + 1] * 4
    assert flops_of(pruned, test) == result.summary.final.flops <= flops_of(model, test) / 4
    found, wanted = (each(test).log_softmax(1) for each in (pruned, model))
    divergence = F.kl_div(found, wanted, reduction="batchmean", log_target=True)
    assert result.summary.final.divergence == pytest.approx(float(divergence), rel=0.01)
    if recover:
        assert figures["recovered"].divergence < figures["pruned"].divergence
        return
    for block in "23":
        found, wanted = (outputs_of(each, f"{block}.1", data) for each in (pruned, model))
        wanted = wanted[:, result.kept[f"{block}.0"]]
        for moment in (torch.mean, torch.std):
            ours, theirs = (moment(y, (0, 2, 3)) for y in (found, wanted))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0.05)
