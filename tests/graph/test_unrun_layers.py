"""What the adapter never runs must still work, and get every channel that it got before."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from amc.cost.model import FlopsCost
from amc.errors import AmcError
from amc.graph import trace, tracing
from amc.graph.flops import count_flops

IMAGES = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def call(model, batch):
    return model(batch)


def first_stage(model, batch):
    return model.first(model.trunk(batch))


def chain(*widths):
    return nn.Sequential(*(nn.Conv2d(a, b, 1) for a, b in pairwise(widths)))


class TwoStage(nn.Module):
    """Its own forward also returns `rest(self, features)`."""

    def __init__(self, rest=None, second=None, traceable=True):
        super().__init__()
        self.trunk, self.first = chain(3, 14, 14, 14), chain(14, 10, 2)
        self.rest, self.traceable = rest, traceable
        if type(second) is torch.Tensor:
            self.register_buffer("second", second)
        else:
            self.second = second

    def forward(self, x, everything=True):
        features = self.trunk(x)
        outputs = [self.first(features)]
        if everything and self.rest and (self.traceable or features.abs().sum() > 0):
            outputs.append(self.rest(self, features))
        return outputs


def pruned_by(model, forward, batch=IMAGES):
    """The graph, the names of its groups, and a sliced model."""
    graph = trace(model.eval(), forward, batch)
    keep = np.zeros(graph.bundles, bool)
    for group in graph.groups:
        keep[group.bundles[:, : group.widths[0] // len(group.bundles)]] = True
    pruned = graph.slice(model, keep)
    graph.verify(model, pruned, keep)
    widths = [group.widths[0] for group in graph.groups]
    assert FlopsCost(graph)(widths) == count_flops(pruned, forward, batch)
    return graph, [group.name for group in graph.groups], pruned


SECOND_STAGES = {
    "layers": (lambda m, x: m.second(x), chain(14, 10, 3), ["second"]),
    "norm": (lambda m, x: m.second(x), nn.BatchNorm2d(14), ["second"]),
    "parameter": (lambda m, x: x.mean((2, 3)) @ m.second, nn.Parameter(torch.ones(14)), ["second"]),
    "buffer": (lambda m, x: x.mean((2, 3)) @ m.second, torch.ones(14, 3), []),
    "literal_size": (lambda m, x: x.view(-1, 14 * 16).sum(1), None, []),
    "returned": (lambda m, x: x, None, []),
}


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize("name", SECOND_STAGES)
def test_what_the_models_own_forward_reads_stays_whole(name, traceable):
    rest, second, unrun = SECOND_STAGES[name]
    model = TwoStage(rest, second, traceable)
    graph, groups, pruned = pruned_by(model, first_stage)
    assert groups == ["trunk.0", "trunk.1", "first.0"]
    assert graph.unrun == unrun
    assert [y.shape for y in pruned(IMAGES)] == [y.shape for y in model(IMAGES)]
    assert not any(layer.weight.startswith("second") for layer in graph.layers)


@pytest.mark.parametrize("traceable", [True, False])
def test_an_option_that_skips_a_stage(traceable):
    model = TwoStage(lambda m, x: m.second(x), chain(14, 3), traceable)
    graph, groups, pruned = pruned_by(model, lambda model, x: model(x, everything=False))
    assert groups == ["trunk.0", "trunk.1", "first.0"]
    assert graph.frozen["trunk.2"].startswith("second, which the adapter does not run")
    assert pruned(IMAGES)[1].shape == (2, 3, 4, 4)


@pytest.mark.parametrize("traceable", [True, False])
def test_an_own_forward_that_reaches_into_a_module(traceable):
    model = TwoStage(lambda m, x: m.second(m.trunk[0](x[:, :3])), chain(14, 3), traceable)
    _, groups, pruned = pruned_by(model, first_stage)
    assert "trunk.0" not in groups and "first.0" in groups
    assert pruned(IMAGES)[1].shape == (2, 3, 4, 4)


def test_an_untraceable_forward_that_reads_a_weight_is_found_out_by_running_it():
    model = TwoStage(lambda m, x: m.trunk[0].weight.view(14, 3), traceable=False)
    _, groups, pruned = pruned_by(model, first_stage)
    assert "trunk.0" not in groups
    assert pruned(IMAGES)[1].shape == (14, 3)


def test_an_own_forward_that_needs_other_arguments():
    class Prompted(TwoStage):
        def forward(self, x, prompt):
            return self.second(torch.cat([self.trunk(x), prompt], 1))

    _, groups, pruned = pruned_by(Prompted(second=chain(19, 3)), first_stage)
    assert groups == ["trunk.0", "trunk.1", "first.0"]
    assert pruned(IMAGES, torch.ones(2, 5, 4, 4)).shape == (2, 3, 4, 4)


def test_what_stays_inside_a_method_is_pruned():
    class Decoded(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = chain(3, 9, 9, 2)

        def raw(self, x):
            return self.c(self.b(self.a(x).relu()))

        def forward(self, x):
            return self.raw(x).numpy()

    assert pruned_by(Decoded(), lambda model, x: model.raw(x))[1] == ["a", "b"]


@pytest.mark.parametrize(
    ("second", "whole"),
    [
        (nn.Linear(5, 2), []),
        (chain(14, 10, 2), ["trunk.2"]),
        (nn.Linear(14 * 16, 2), ["trunk.2"]),
        (nn.Linear(14 * 4, 2), ["trunk.2"]),
        (nn.Conv2d(14 + 3, 2, 1), ["trunk.2"]),
        (nn.Conv2d(10, 2, 1), ["first.0"]),
    ],
)
def test_a_head_that_no_forward_runs_keeps_only_what_fits_it(second, whole):
    graph, groups, _ = pruned_by(TwoStage(second=second), call)
    assert {"trunk.0", "trunk.1", "trunk.2", "first.0"} - set(groups) == set(whole)
    assert graph.unrun == ["second"]


def test_faster_rcnn():
    torch.manual_seed(0)
    backbone = chain(3, 12, 12, 12)
    backbone.out_channels = 12
    model = FasterRCNN(
        backbone,
        min_size=16,
        max_size=16,
        rpn_anchor_generator=AnchorGenerator(((4, 8),), ((1.0,),)),
        rpn_post_nms_top_n_test=5,
        box_head=TwoMLPHead(12 * 49, 12),
        box_predictor=FastRCNNPredictor(12, 3),
    )
    images = torch.rand(2, 3, 16, 16)
    graph, groups, pruned = pruned_by(model, lambda m, x: m.rpn.head([m.backbone(x)]), images)
    assert groups == ["backbone.0", "backbone.1", "rpn.head.conv.0.0"]
    assert graph.unrun == ["roi_heads"]
    assert pruned(images)[0]["boxes"].shape[1] == 4


class Picky(nn.Module):
    """It has no layers, and fails at a width that tracing does not try."""

    def forward(self, x):
        assert x.shape[1] != 2
        return x.mean((2, 3))


class PickyRoot(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16, 3, 1, 1))
        self.rest = chain(16, 16, 2)

    def forward(self, x):
        x = nn.functional.conv2d(x, self.weight)
        assert x.shape[1] != 2
        return self.rest(x)


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (nn.Sequential(*chain(3, 16, 16), Picky(), nn.Linear(16, 2)), ["0"]),
        (
            nn.Sequential(*chain(3, 16, 16), Picky(), nn.Linear(16, 16), nn.Linear(16, 2)),
            ["0", "3"],
        ),
        (PickyRoot(), ["rest.0"]),
    ],
)
def test_the_advice_after_a_failed_verification_works(model, left):
    with pytest.raises(AmcError, match="leave_alone") as raised:
        pruned_by(model, call)
    names = re.findall("'(.*?)'", str(raised.value).partition("; put")[2].partition(" in the")[0])
    graph = trace(model, call, IMAGES, names)
    assert [group.name for group in graph.groups] == left


def test_the_advice_for_a_layer_that_is_too_wide_works(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_CHANNELS", 15)
    model = PickyRoot()
    model.rest = chain(16, 8, 2)
    with pytest.raises(AmcError, match="put 'weight' in"):
        trace(model, call, IMAGES)
    assert [group.name for group in trace(model, call, IMAGES, ["weight"]).groups] == ["rest.0"]
