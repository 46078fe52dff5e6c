"""Counts and scores, against figures worked out by hand."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import amc
import amc.workflows.measure
from amc.data import Samples
from amc.envs.adapters import task_of
from amc.graph.flops import count_flops, count_params, thop_flops
from amc.model.kinds import Classes
from amc.workflows.measure import measure

CPU = torch.device("cpu")


def classes(adapter):
    return replace(task_of(adapter), kind=Classes())


def call(model, batch):
    return model(batch)


class Subclass(nn.Conv2d):
    pass


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


class Plain(amc.Adapter):
    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def test_counts_of_a_convolution_subclass_leave_the_model_alone():
    model = nn.Sequential(Subclass(3, 4, 3), nn.BatchNorm2d(4, affine=False))
    before = copy.deepcopy(model.state_dict())
    images = torch.ones(2, 3, 7, 7)
    assert count_flops(model, call, images) == 3 * 4 * 9 * 25
    assert thop_flops(model[:1], call, images) == 3 * 4 * 9 * 25
    assert thop_flops(model, call, images) > 3 * 4 * 9 * 25
    assert count_params(model) == 3 * 4 * 9 + 4
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)


def test_fused_attention_counts_as_two_matrix_products():
    heads, tokens, width = 2, 5, 8
    products = 2 * tokens * tokens * width
    assert count_flops(Attention(), call, torch.ones(2, heads, tokens, width)) == heads * products
    layer = nn.TransformerEncoderLayer(width, heads, dim_feedforward=16, batch_first=True)
    linear = tokens * (4 * width * width + 2 * width * 16)
    assert count_flops(layer, call, torch.ones(2, tokens, width)) == products + linear


def test_thop_has_no_count_where_it_cannot_run():
    by_keyword = lambda model, batch: model(input=batch)  # noqa: E731
    assert thop_flops(nn.Conv1d(1, 1, 1), by_keyword, torch.ones(2, 1, 1)) is None


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("kept_bytes", [0, 100, 10**6])
def test_figures_match_one_plain_pass(labelled, kept_bytes, monkeypatch):
    monkeypatch.setattr(amc.workflows.measure, "KEPT_BYTES", kept_bytes)
    torch.manual_seed(0)
    original, other = Plain().build(), Plain().build()
    inputs, labels = torch.randn(70, 6), torch.randint(3, (70,))
    samples = Samples.of((inputs, labels) if labelled else inputs)

    figures = measure(classes(Plain()), original, {"other": other}, samples, CPU)

    assert original.training and other.training
    expected, outputs = original.eval()(inputs), other.eval()(inputs)
    for name, logits in {"original": expected, "other": outputs}.items():
        top = logits.argmax(1)
        accuracy = (top == labels).double().mean().item()
        kl = (expected.softmax(1) * (expected.log_softmax(1) - logits.log_softmax(1))).sum(1)
        assert figures[name].score == (pytest.approx(accuracy) if labelled else None)
        assert figures[name].agreement == (top == expected.argmax(1)).sum().item() / 70
        assert figures[name].divergence == pytest.approx(kl.mean().item(), abs=1e-5)
        assert figures[name].flops == 6 * 8 + 8 * 3


def test_each_model_runs_once_over_the_samples():
    seen = []

    class Counting(Plain):
        def forward(self, model, batch):
            seen.append(len(batch))
            return model(batch)

    models = {name: Plain().build() for name in "ab"}
    measure(classes(Counting()), Plain().build(), models, Samples.of(torch.ones(64, 6)), CPU)
    assert sum(seen) == 3 * (64 + 3 * 2)  # the layout's trial and the counters take two each


def test_a_model_that_views_a_feature_map_is_measured():
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    figures = measure(
        classes(Plain()), Viewing(3, 4, 3), {}, Samples.of(torch.ones(4, 3, 5, 5)), CPU
    )
    assert figures["original"].flops == 3 * 4 * 9 * 9
