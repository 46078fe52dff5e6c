"""The kind of a model's outputs is settled from the evidence, and each kind is judged rightly."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, kl_divergence
from torch.nn import functional as F

import amc
from amc.data import Samples
from amc.envs.adapters import resolve, task_of
from amc.model.evidence import Evidence, settle
from amc.model.kinds import Classes, Embeddings, MultiLabel, Regression
from amc.training.distil import _cross_entropy

UNITS, OFFSETS = torch.tensor([5e4, 0.02, 1.0]), torch.tensor([3e5, 0.05, 0.0])


def draw(count, seed):
    """Five clusters, with three quantities that each depend on a third of the features."""
    fixed, generator = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    centres, mixing = torch.randn(5, 18, generator=fixed), torch.randn(3, 6, 2, generator=fixed)
    labels = torch.randint(5, (count,), generator=generator)
    x = centres[labels] + torch.randn(count, 18, generator=generator)
    y = torch.stack(
        [(part @ m).abs().sum(1) for part, m in zip(x.chunk(3, 1), mixing, strict=True)]
    )
    return x, labels, (y.T - 5) / 3


X, LABELS, Y = draw(1000, 1)
LOSSES = {
    "classes": (5, lambda out, rows: F.cross_entropy(out, LABELS[rows])),
    "binary": (
        1,
        lambda out, rows: F.binary_cross_entropy_with_logits(out, (Y[rows, :1] > 0) * 1.0),
    ),
    "labels": (3, lambda out, rows: F.binary_cross_entropy_with_logits(out, (Y[rows] > 0) * 1.0)),
    "quantities": (3, lambda out, rows: F.mse_loss(out, Y[rows])),
}


@cache
@torch.enable_grad()
def trained(name):
    torch.manual_seed(0)
    width, loss = LOSSES[name]
    model = nn.Sequential(nn.Linear(18, 61), nn.ReLU(), nn.Linear(61, 37), nn.ReLU())
    model.append(nn.Linear(37, width))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(len(X), (300, 64)):
        optimizer.zero_grad()
        loss(model(X[rows]), rows).backward()
        optimizer.step()
    return model.requires_grad_(False).eval()


def in_units():
    model = copy.deepcopy(trained("quantities"))
    model[4].weight *= UNITS[:, None]
    model[4].bias.mul_(UNITS).add_(OFFSETS)
    return model


class Unit(nn.Module):
    def forward(self, x):
        return F.normalize(x)


def ending(name, *layers):
    return lambda: nn.Sequential(trained(name), *layers)


EVIDENCE = {
    "labels": (ending("classes"), LABELS, "classes", True),
    "labels in a column": (ending("classes"), LABELS[:, None], "classes", True),
    "labels as floats": (ending("classes"), LABELS.double(), "classes", True),
    "one-hot": (ending("classes"), F.one_hot(LABELS), "classes", True),
    "smoothed": (ending("classes"), F.one_hot(LABELS) * 0.9 + 0.02, "classes", True),
    "trained logits alone": (ending("classes"), None, "classes", False),
    "log-probabilities": (ending("quantities", nn.LogSoftmax(1)), None, "classes", False),
    "one logit": (ending("binary"), Y[:, 0] > 0, "classes", True),
    "one probability": (
        ending("binary", nn.Sigmoid(), nn.Flatten(0)),
        Y[:, 0] > 0,
        "classes",
        True,
    ),
    "several labels": (ending("labels"), (Y > 0).float(), "multi-label", True),
    "their probabilities": (ending("labels", nn.Sigmoid()), (Y > 0).long(), "multi-label", True),
    "quantities": (ending("quantities"), Y, "regression", True),
    "rounded quantities": (in_units, (Y * UNITS + OFFSETS).round(decimals=3), "regression", True),
    "some unknown": (ending("quantities"), Y.where(X[:, :3] > -1, torch.nan), "regression", True),
    "in other units": (ending("quantities"), Y * UNITS + OFFSETS, "regression", False),
    "quantities alone": (ending("quantities"), None, "unknown", False),
    "unlike quantities alone": (in_units, None, "unknown", False),
    "several labels alone": (ending("labels"), None, "unknown", False),
    "unit vectors": (
        lambda: nn.Sequential(trained("classes")[:3], Unit()),
        None,
        "embeddings",
        False,
    ),
    "features with labels": (lambda: trained("classes")[:3], LABELS, "embeddings", True),
}


@pytest.mark.parametrize("name", EVIDENCE)
def test_the_kind_follows_from_the_evidence(name):
    build, targets, kind, scored = EVIDENCE[name]
    model, batch = build(), X if targets is None else (X, targets)
    task = task_of(resolve(model))
    task = settle(task, Evidence.gather(task, model, Samples.of(batch), "cpu"))
    score = task.score([(model(X), batch)])
    assert task.kind.name == kind
    assert score > 0.85 if scored else score is None


@pytest.mark.parametrize("labelled", [True, False])
def test_a_price_does_not_drown_out_a_rate(labelled):
    model, (x, _, y) = in_units(), draw(500, 2)
    data, test = ((a, b * UNITS + OFFSETS) if labelled else a for a, b in ((X, Y), (x, y)))
    result = amc.prune(model, data, test_data=test, flops=0.4, episodes=4)
    found = (result.model(x) - OFFSETS) / UNITS
    r2 = 1 - (found - y).square().mean(0) / y.var(0, correction=0)
    final = result.summary.final
    assert r2.min() > 0.9 and final.agreement is None
    assert final.score == (pytest.approx(float(r2.mean()), abs=1e-3) if labelled else None)
    if labelled:
        assert result.summary.metric == "R²"
        assert final.worst.after == pytest.approx(float(r2[final.worst.index]), abs=1e-3)


def test_each_of_several_outputs_and_channels_has_its_own_scale():
    class Forecast(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return {"steps": torch.stack([y, y + UNITS], 1)}

    model, x = Forecast(in_units()), draw(500, 2)[0]
    found, wanted = (
        m(x)["steps"] for m in (amc.prune(model, X, flops=0.4, episodes=4).model, model)
    )
    assert ((found - wanted).square().mean(0) / wanted.var(0)).max() < 0.1


@pytest.mark.parametrize("labelled", [True, False])
def test_max_drop_of_a_regressor_is_in_points_of_r2(labelled):
    model, (x, _, y) = in_units(), draw(2000, 2)
    data = (X, Y * UNITS + OFFSETS) if labelled else X
    result = amc.prune(model, data, max_drop=2, agent="sensitivity", recover=False)
    before, after = (((m(x) - OFFSETS) / UNITS - y).square().mean(0) for m in (model, result.model))
    assert ((after - before) / y.var(0)).max() < 0.07
    assert result.summary.drop.metric == ("R²" if labelled else "closeness")


def test_scores_and_divergences_by_hand():
    answers, targets = (
        torch.tensor([[1, 1], [1, 0], [0, 0]]),
        torch.tensor([[1, 0], [0, 1], [0, 1]]),
    )
    assert MultiLabel().score(answers.bool(), targets.bool()) == pytest.approx((2 / 3 + 0) / 2)
    a, b = torch.randn(2, 7, 3, generator=torch.Generator().manual_seed(0))
    expected = kl_divergence(Bernoulli(logits=b), Bernoulli(logits=a))
    torch.testing.assert_close(MultiLabel().divergence(a, b), expected.sum(1))
    torch.testing.assert_close(Classes().divergence(a[:, 0], b[:, 0]), expected[:, 0])
    r2 = 1 - np.square((a - b).numpy()).sum(0) / (7 * b.numpy().var(0))
    assert Regression().score(a, b) == pytest.approx(float(r2.mean()), rel=1e-5)
    vectors = torch.tensor([[1, 0], [5, 1], [0, 1], [-1, 3], [1, 4.0]])
    assert Embeddings().score(vectors, torch.tensor([0, 0, 1, 1, 0])) == pytest.approx(3 / 5)


def test_max_drop_protects_a_rare_class():
    torch.manual_seed(0)
    x = torch.randn(40_000, 18)
    size = x[:, :6].abs().sum(1)
    rare, usual = x[size > size.quantile(0.95)], x[size < size.quantile(0.85)]
    model = nn.Sequential(nn.Linear(18, 97), nn.ReLU(), nn.Linear(97, 2))
    optimizer, labels = torch.optim.Adam(model.parameters(), 1e-2), torch.arange(64) // 48
    for _ in range(300):
        batch = torch.cat([usual[torch.randint(9000, (48,))], rare[torch.randint(1000, (16,))]])
        optimizer.zero_grad()
        F.cross_entropy(model(batch), labels).backward()
        optimizer.step()
    data, test = (
        (torch.cat([rare[i : i + n], usual[-i - 990 : -i]]), (torch.arange(n + 990) < n).long())
        for i, n in ((1000, 10), (1100, 900))
    )
    result = amc.prune(
        model, data, test_data=(test[0][:900], test[1][:900]), max_drop=1, episodes=4, recover=False
    )
    before, after = (
        float(m(test[0][:900]).argmax(1).float().mean()) for m in (model, result.model)
    )
    worst = result.summary.final.worst
    assert after > before - 0.08
    assert (worst.index, worst.samples) == (1, 900)
    assert (worst.before, worst.after) == pytest.approx((before, after))


def test_a_label_that_augmentation_has_made_wrong_teaches_nothing():
    logits = torch.zeros(2, 2, requires_grad=True)
    teacher_sees, labels = torch.tensor([[4.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1])
    for share in (None, torch.tensor([1.0, 1.0])):
        [gradient] = torch.autograd.grad(
            _cross_entropy(logits, teacher_sees, labels, share), logits
        )
        assert gradient.tolist() == [[-0.25, 0.25], [0, 0]]
