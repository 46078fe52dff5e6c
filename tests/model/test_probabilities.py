"""A classifier that ends in a softmax is pruned and measured as the same one without it."""

import pytest
import torch
from support.runs import prune
from torch import nn
from torch.distributions import Categorical, kl_divergence

import amc
from amc.data import Samples
from amc.envs.adapters import resolve, task_of
from amc.model.evidence import Evidence, settle
from amc.model.kinds import Classes, identity, undo_sigmoid, undo_softmax
from amc.result import Result
from amc.workflows.evaluate import evaluate

pytestmark = pytest.mark.usefixtures("short_plans")


def settled(adapter, model, inputs):
    task = task_of(adapter)
    return settle(task, Evidence.gather(task, model, Samples.of(inputs), "cpu"))


def test_every_verb_reports_the_kl_of_the_probabilities(
    tiny_net, tiny_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(Result, "_report", lambda *_: None)
    soft, run = nn.Sequential(*tiny_net, nn.Softmax(1)), tmp_path / "run"
    unseen, images = tiny_images[128:], tiny_images[:64]
    data = images, tiny_net(images).argmax(1)
    result = prune(soft, data, test_data=unseen, out=run)
    tuned = amc.finetune(run, data, model=soft, test_data=unseen, epochs=1)
    packed = amc.compress(soft, data, test_data=unseen, size=0.5, agent="threshold", epochs=0)
    for model, figures in (
        (result.model, result.summary.final),
        (tuned.model, tuned.summary.final),
        (packed.model, packed.summary.final),
        (amc.load(run, soft), evaluate(run, unseen, soft).models["pruned"]),
    ):
        found = model(unseen).detach()
        torch.testing.assert_close(found.sum(1), torch.ones(len(unseen)))
        expected = kl_divergence(Categorical(soft(unseen).detach()), Categorical(found)).mean()
        assert figures.divergence == pytest.approx(float(expected), rel=0.02)
    plain = prune(tiny_net, data, test_data=unseen).summary.final
    assert result.summary.final.divergence < 1.5 * plain.divergence


def test_the_users_own_methods_get_probabilities():
    class Mine(amc.Adapter):
        def build(self):
            return nn.Softmax(1)

        def divergence(self, outputs, reference):
            return (outputs - reference).abs().sum(1)

        def score(self, results):
            return min(float(outputs.max()) for outputs, _ in results)

    p, q = torch.tensor([[0.25, 0.75]]), torch.tensor([[0.5, 0.5]])
    task = settled(Mine(), nn.Softmax(1), torch.cat([p, q]))
    a, b = (task.forward(nn.Identity(), x) for x in (p, q))
    assert task.classifies and float(task.divergence(a, b)) == pytest.approx(0.5)
    assert task.score([(a, None)]) == pytest.approx(0.75)


def test_a_probability_of_zero_keeps_gradients_finite():
    model, logits = nn.Softmax(1), torch.tensor([[0.0, -85.0, -200.0]], requires_grad=True)
    (100 * Classes(undo_softmax).divergence(model(logits), torch.ones(1, 3) / 3)).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("outputs", [[[2.0, -1.0]], [[0.9, 0.8]], [[0.5, 0.5], [3.0, 0.0]]])
def test_other_scores_are_left_alone(outputs):
    model = nn.Identity()
    assert settled(resolve(model), model, torch.tensor(outputs * 2)).kind.link is identity


def test_sigmoids_that_are_sure_of_one_class_are_no_softmax():
    adapter, sure = resolve(nn.Sigmoid()), 40 * torch.eye(3) - 20
    assert settled(adapter, nn.Sigmoid(), sure).kind.link is undo_sigmoid
