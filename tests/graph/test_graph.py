"""The graph's contract: layers, widths, slicing, verification, cost and errors."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.networks import c2f_net, conv_bn, mobilenet_v1, sep_net, shuffle
from support.oracle import random_keep
from torch import nn

from amc.cost.model import FlopsCost
from amc.errors import AmcError
from amc.graph import FIXED, trace

IMAGES = torch.zeros(2, 3, 16, 16)


def call(model, batch):
    return model(batch)


def chain(*widths, **options):
    pairs = zip((3, *widths), (*widths, 2), strict=True)
    return nn.Sequential(*(nn.Conv2d(a, b, 1, **options) for a, b in pairs))


@pytest.fixture(scope="module")
def mobile():
    model = mobilenet_v1()
    return model, trace(model, call, IMAGES)


def test_layers_describe_the_model(mobile):
    _, graph = mobile
    stem, depthwise, *_, head = graph.layers
    assert (stem.weight, stem.bias, stem.norm, stem.kind) == ("0.0.weight", None, "0.1", "conv")
    assert (stem.size, stem.stride, stem.kernel, stem.flops) == ((16, 16), 2, 3, 8 * 8 * 16 * 27)
    assert (stem.inputs == FIXED).all()
    assert depthwise.depthwise and (depthwise.outputs == stem.outputs).all()
    assert (head.kind, head.size, head.bias, head.norm) == ("linear", (1, 1), "6.bias", None)
    assert [group.name for group in graph.groups] == ["0.0", "1.1.0", "2.1.0", "3.1.0"]
    assert graph.groups[0].producer is stem


def test_a_norm_that_is_shared_or_bypassed_belongs_to_no_layer():
    def forward(model, x):
        a, b, c, shared, bypassed = model
        y = c(shared(a(x)) + shared(b(x)))
        return y + bypassed(y)

    convs = nn.Conv2d(3, 8, 1), nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1)
    model = nn.ModuleList([*convs, nn.BatchNorm2d(8), nn.BatchNorm2d(8)])
    assert [layer.norm for layer in trace(model, forward, IMAGES).layers] == [None] * 3


def test_widths():
    graph = trace(chain(100, 64, 48, 16, 6), call, IMAGES)
    assert [group.widths for group in graph.groups] == [
        (*range(8, 100, 8), 100),
        tuple(range(8, 65, 8)),
        tuple(range(4, 49, 4)),
        tuple(range(2, 17, 2)),
        (2, 3, 4, 5, 6),
    ]


def test_convolution_groups_choose_their_channels_independently():
    model = nn.Sequential(nn.Conv2d(3, 128, 1), nn.Conv2d(128, 32, 1, groups=32))
    (group,) = trace(model, call, IMAGES).groups
    assert group.bundles.shape == (32, 4)
    assert group.widths == (32, 64, 96, 128)


def test_slicing_keeps_order_format_and_independence(mobile):
    model, graph = mobile
    model = mobilenet_v1().to(memory_format=torch.channels_last)
    model[0][0].weight.requires_grad_(False)
    _, keep = random_keep(graph, 0)
    pruned = graph.slice(model, keep)
    kept = np.append(keep, True)
    for layer in graph.layers:
        old, new = model.get_parameter(layer.weight), pruned.get_parameter(layer.weight)
        expected = old[kept[layer.outputs]]
        assert torch.equal(new, expected if layer.depthwise else expected[:, kept[layer.inputs]])
        assert new.requires_grad == old.requires_grad
        assert new.ndim == 2 or new.is_contiguous(memory_format=torch.channels_last)
    storage = [{t.data_ptr() for t in m.state_dict().values()} for m in (model, pruned)]
    assert not storage[0] & storage[1]
    conv, norm, _ = pruned[2][0]
    assert conv.in_channels == conv.out_channels == conv.groups == norm.num_features
    assert conv.groups == len(conv.weight) < 32
    graph.verify(model, pruned, keep)


def test_tracing_leaves_no_trace(capfd):
    model = nn.Sequential(conv_bn(3, 8), nn.Dropout(), conv_bn(8, 2))
    model[0].eval()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    attributes = [(set(vars(module)), module.training) for module in model.modules()]
    seeds = torch.get_rng_state(), random.getstate()
    trace(model, call, IMAGES)
    torch.testing.assert_close(model.state_dict(), state)
    assert attributes == [(set(vars(module)), module.training) for module in model.modules()]
    assert torch.equal(seeds[0], torch.get_rng_state()) and seeds[1] == random.getstate()
    assert capfd.readouterr() == ("", "")


def test_a_module_that_holds_a_computed_tensor_can_be_sliced():
    model = chain(8, 8, 8)
    nn.utils.spectral_norm(model[0])
    model(IMAGES)
    graph = trace(model, call, IMAGES)
    assert [group.name for group in graph.groups] == ["1", "2"]
    assert graph.slice(model, random_keep(graph, 0)[1])(IMAGES).shape == (2, 2, 16, 16)


def test_cost_is_vectorised_and_knows_what_a_group_touches():
    cost = FlopsCost(trace(chain(16, 8), call, IMAGES))
    widths = np.array([[[16, 8], [4, 8], [4, 2]]])
    a, b = widths[..., 0], widths[..., 1]
    assert np.array_equal(cost(widths), 256 * (3 * a + a * b + b * 2))
    assert cost.touched.tolist() == [256 * (48 + 128), 256 * (128 + 16)]


def test_a_model_with_nothing_to_prune():
    graph = trace(chain(), call, IMAGES)
    assert (graph.groups, graph.bundles) == ([], 0)
    assert FlopsCost(graph)([]) == 256 * 6


@dataclass
class Outputs:
    features: torch.Tensor
    logits: torch.Tensor


def test_dict_batches_and_dataclass_outputs():
    def forward(model, batch):
        features = model[:2](batch["left"] - batch["right"])
        return Outputs(features, model[2](features))

    graph = trace(chain(8, 8), forward, {"left": IMAGES, "right": IMAGES, "ids": ["a", "b"]})
    assert [group.name for group in graph.groups] == ["0"]


def test_leave_alone():
    graph = trace(mobilenet_v1(), call, IMAGES, leave_alone=["0.1", "[2].*"])
    assert [group.name for group in graph.groups] == ["3.1.0"]
    assert graph.frozen["2.1.0"] == graph.frozen["0.0"] == "left alone"
    with pytest.raises(AmcError, match="no module that matches 'head'"):
        trace(c2f_net(), call, IMAGES, leave_alone=["head"])


class Shuffle(nn.Module):
    groups = 2

    def forward(self, x):
        return shuffle(x, self.groups)


def test_verify_rejects_a_model_that_runs_with_the_wrong_wiring():
    model = chain(16).insert(1, Shuffle())
    graph = trace(model, call, IMAGES)
    keep = np.arange(graph.bundles) < 6
    pruned = graph.slice(model, keep)
    graph.verify(model, pruned, keep)
    pruned[1].groups = 3
    assert pruned(IMAGES).shape == model(IMAGES).shape
    with pytest.raises(AmcError, match=r"not wired like the original: view at test_graph\.py"):
        graph.verify(model, pruned, keep)


def test_verify_rejects_unequal_parts():
    model = sep_net()
    graph = trace(model, call, IMAGES)
    keep = np.ones(graph.bundles, bool)
    keep[graph.groups[0].bundles[0, 0]] = False
    with pytest.raises(AmcError, match="equally many"):
        graph.verify(model, model, keep)


class Branching(nn.Module):
    def __init__(self, in_eval):
        super().__init__()
        self.body, self.in_eval = chain(8), in_eval

    def forward(self, x):
        if (self.in_eval or self.training) and x.sum() > 0:
            x = -x
        return self.body(x)


def test_data_dependent_control_flow_is_an_error_that_points_at_its_line(capfd):
    line = Branching.forward.__code__.co_firstlineno + 1
    with pytest.raises(AmcError, match=rf"test_graph\.py:{line}: .*tensor's values$") as raised:
        trace(Branching(in_eval=True), call, IMAGES)
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


def test_an_untraceable_train_mode_matters_only_if_it_has_layers_of_its_own():
    model = Branching(in_eval=False)
    assert len(trace(model, call, IMAGES).groups) == 1
    model.auxiliary = nn.Conv2d(8, 2, 1)
    with pytest.raises(AmcError, match="in train mode"):
        trace(model, call, IMAGES)


def test_an_input_that_does_not_fit_is_one_line(capfd):
    with pytest.raises(AmcError, match=r"cannot trace the model.*channel"):
        trace(chain(8), call, torch.zeros(2, 1, 4, 4))
    assert capfd.readouterr() == ("", "")
