"""Models and data that do not belong together are refused, and those that do are not."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from support.runs import Notes
from torch import nn
from torch.nn import functional as F

import amc
from amc import AmcError
from amc.cli import main
from amc.data import Samples
from amc.envs.adapters import resolve, task_of
from amc.model.checks import at_initial_values, settle_and_check
from amc.model.kinds import Classes, mean_auc, undo_sigmoid

QUICK = {"agent": "uniform", "recover": False}
X, MIXING = torch.randn(2030, 12, generator=torch.Generator().manual_seed(0)).split([2000, 30])
Z = X @ MIXING.T
NET = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(12, 47), nn.ReLU(), nn.Linear(47, {}))
"""
TASKS = {
    "classes": (lambda z: z.argmax(1), F.cross_entropy),
    "quantities": (lambda z: z, F.mse_loss),
    "opposed": (lambda z: z - z.mean(1, keepdim=True), F.mse_loss),
    "labels": (lambda z: (z > 2).float(), F.binary_cross_entropy_with_logits),
}


def targets(name, width):
    return TASKS[name][0](Z[:, :width])


def mlp(width):
    torch.manual_seed(0)
    layers = nn.Linear(12, 47), nn.ReLU(), nn.Linear(47, 43), nn.ReLU(), nn.Linear(43, width)
    return nn.Sequential(*layers).eval()


@cache
@torch.enable_grad()
def trained(name, width):
    model, y = mlp(width), targets(name, width)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(X), (200, 128)):
        optimizer.zero_grad()
        TASKS[name][1](model(X[rows]), y[rows]).backward()
        optimizer.step()
    return model.requires_grad_(False)


@torch.no_grad()
def check(model, batch):
    task = task_of(resolve(model))
    return settle_and_check(task, model, Samples.of(batch), "cpu", "data", Notes())


@pytest.mark.parametrize(("width", "given"), [(10, {}), (1, {}), (2, {"y": 50 * Z[:, :2] + 300})])
def test_forgotten_weights_without_batch_norms(width, given, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.py").write_text(NET.format(width))
    np.savez("x.npz", x=X, **given)
    assert main(["train", "--model", "plain.py:build", "--data", "x.npz"]) == 1
    assert "never trained: give --weights" in " ".join(capsys.readouterr().err.split())


def test_a_trained_model_is_not_at_its_initial_values():
    decayed = copy.deepcopy(trained("classes", 10))
    for weight in decayed.parameters():
        weight /= 20
    assert at_initial_values(mlp(10))
    assert not any(map(at_initial_values, [trained("classes", 10), decayed, nn.GRU(3, 5)]))


class Tabular(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.embedding, self.body, self.limit = nn.Embedding(7, 1), mlp(1), limit
        self.categories = set()

    def forward(self, x):
        self.categories |= set(x[:, 0].tolist())
        assert x.max() < self.limit
        return self.body(torch.cat([self.embedding(x[:, 0].long()), x[:, 1:]], 1)).sigmoid()


@pytest.mark.parametrize("limit", [torch.inf, 10])
def test_probing_keeps_categories_and_may_be_rejected(limit):
    model, x = Tabular(limit), torch.cat([torch.arange(2000)[:, None] % 7, X[:, 1:]], 1)
    assert check(model, x).task.kind.link is undo_sigmoid
    assert model.categories == set(range(7))


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_a_risk_that_never_passes_a_half_is_judged_by_its_ranking(columns, seed):
    logits = (0.45 * X[:, :1] - 1.5).clamp_max(-0.1)
    y = logits[:, 0].sigmoid().bernoulli(generator=torch.Generator().manual_seed(seed))
    outputs = F.pad(logits, (columns - 1, 0))
    assert check(nn.Identity(), (outputs, y)).task.classifies
    with pytest.raises(AmcError, match=r"AUC of 0\.[34]\d, where guessing"):
        check(nn.Identity(), (outputs, 1 - y))


def test_auc_by_hand():
    scores = torch.tensor([1.0, 3, 5, 7, 9, 0, 2, 3, 4, 6])[:, None]
    auc = mean_auc(scores, torch.arange(10)[:, None] < 5)
    assert auc == pytest.approx((1 + 2.5 + 4 + 5 + 5) / 25)


@pytest.mark.parametrize(
    ("name", "width", "kind"),
    [
        *(("classes", width, "classes") for width in (10, 30)),
        *(("opposed", width, "unknown") for width in (2, 3)),
        *((name, width, "unknown") for name in ("quantities", "labels") for width in (10, 30)),
    ],
)
def test_the_kind_without_labels(name, width, kind):
    assert check(trained(name, width), X).task.kind.name == kind


@pytest.mark.parametrize("marker", [-100, -1, 255])
def test_a_marker_among_the_labels_makes_no_embeddings(marker):
    labels = targets("classes", 10)
    outputs = Z[:, :10] + 20  # only the labels show that these are class scores
    found = check(nn.Identity(), (outputs, labels.where(torch.arange(2000) % 20 > 0, marker)))
    assert found.task.classifies and not found.labelled


def test_embeddings_need_labels_that_their_neighbours_share():
    ids = torch.arange(2000) % 17
    assert check(nn.Identity(), (X, 100 + ids)).task.kind.name == "unknown"
    assert check(nn.Identity(), (X + 3 * MIXING[ids], 100 + ids)).task.kind.name == "embeddings"


@pytest.mark.parametrize(("width", "present"), [(2, 2), (3, 3), (10, 10), (10, 6)])
def test_labels_that_count_from_one(width, present):
    labels = targets("classes", width)
    with pytest.raises(AmcError, match="the labels count from 1"):
        check(nn.Identity(), (Z[labels < present, :width], labels[labels < present] + 1))


@pytest.mark.parametrize("name", ["quantities", "labels"])
def test_test_targets_must_fit_as_the_datas_do(name):
    model, y = trained(name, 10), targets(name, 10)
    data, x, y = (X[:300], y[:300]), X[-200:], y[-200:]
    for wrong in (y.flip(0), y[:, :3], 50 * y + 300):
        with pytest.raises(AmcError, match="but not those of the test data"):
            amc.prune(model, data, test_data=(x, wrong), **QUICK)
    assert amc.prune(model, data, test_data=(x, y), **QUICK).summary.measured_on == "test"


def test_one_class_is_refused_only_if_the_outputs_hardly_vary():
    model = nn.Sequential(trained("classes", 10), nn.LogSoftmax(1))
    x = X[model(X).argmax(1) == 3]
    assert check(model, x).task.classifies
    with pytest.raises(AmcError, match="about the same outputs"):
        check(model, x[0] + x / 255)


def test_a_risk_that_never_passes_a_half_may_not_lose_its_ranking():
    """Of the 25 pairs of a case and a control, five change places: the AUC falls from 1 to 0.8."""
    risks, cases = torch.arange(10.0)[:, None] / 10 - 9, (torch.arange(10) >= 5).long()
    spoiled = risks.index_fill(0, torch.tensor(5), -10)
    assert Classes().worst_loss(risks, risks, cases) == pytest.approx(0, abs=1e-6)
    assert Classes().worst_loss(spoiled, risks, cases) == pytest.approx(2 * 0.2)
