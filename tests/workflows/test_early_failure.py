"""Bad samples and faulty adapters stop a run before its slow work, or do not stop it at all."""

import copy
import math

import numpy as np
import pytest
import torch
from support.runs import run_with

import amc
from amc.data import Samples
from amc.data.splits import Plan, split
from amc.progress import Progress
from amc.workflows import effort, inputs, pruner


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.delattr(pruner, "calibrate")
    monkeypatch.delattr(inputs, "synthesise")


@pytest.mark.parametrize("role", ["data", "test_data"])
@pytest.mark.parametrize("broken", [17, 63])
def test_a_dataset_with_nan(role, broken, tiny_net, tiny_images, no_slow_work):
    images = tiny_images[:64].clone()
    images[broken, 1, 2, 3] = math.nan
    with pytest.raises(amc.AmcError, match=f"NaN or infinity in input of sample {broken}"):
        amc.prune(tiny_net, **{role: torch.utils.data.TensorDataset(images)}, input_size=8)


def test_recovery_passes_over_a_bad_sample_that_was_not_read_ahead(
    tiny_net, tiny_images, monkeypatch
):
    plan = Plan(8, 8, 0, 32, 16, 16, 0, 8, 8, 8, 8, 8, episodes=1, recovery_steps=10)
    monkeypatch.setattr(effort, "make_plan", lambda *_: plan)
    indices = split(Samples.of(torch.arange(256)), plan, seed=0).training
    unread = indices[plan.reward + plan.calibration :][::8].batch().tolist()

    class Flaky(torch.utils.data.Dataset):
        def __len__(self):
            return 256

        def __getitem__(self, i):
            if i in unread and i > 1:  # the first two are traced
                raise OSError("truncated file")
            return tiny_images[i]

    notes, progress = [], Progress()
    progress.note = notes.append
    settings = amc.Settings(agent="uniform")
    [result] = run_with(progress, tiny_net, Flaky(), settings)
    assert "recovered" in result.summary.models
    assert any("skipped: reading sample" in note for note in notes)


def test_a_model_that_takes_only_the_batch_size_that_was_traced(
    tiny_net, tiny_images, no_slow_work
):
    mine = adapter(tiny_net, forward=lambda _, model, x: model(x).view(2, 10))
    with pytest.raises(amc.AmcError, match="on a batch of 8 failed at"):
        amc.prune(mine, tiny_images)


def adapter(model, **members):
    return type("Mine", (amc.Adapter,), {"build": lambda _: copy.deepcopy(model), **members})()


def labelled_score(_, results):
    return np.mean([float((y.argmax(1) == labels).float().mean()) for y, (_, labels) in results])


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"score": lambda *_: 1 / 0}, r"score failed at .*test_early_failure.py:\d+: ZeroDivision"),
        ({"score": lambda *_: math.nan}, "between 0 and 1, and it gave nan"),
        ({"score": lambda *_: 71.9}, "between 0 and 1, and it gave 71.9"),
        ({"divergence": lambda _, a, b: (a - b).square().mean()}, "one value for each sample"),
    ],
)
def test_a_faulty_adapter(members, cause, tiny_net, tiny_images, no_slow_work):
    with pytest.raises(amc.AmcError, match=cause):
        amc.prune(adapter(tiny_net, **members), tiny_images)


@pytest.mark.parametrize("unlabelled", ["test", "synthetic"])
def test_a_score_that_needs_labels_where_there_are_none(
    unlabelled, tiny_net, tiny_images, no_slow_work
):
    labelled = tiny_images, tiny_net(tiny_images).argmax(1)
    data = {"data": labelled, "test_data": tiny_images} if unlabelled == "test" else {}
    with pytest.raises(amc.AmcError, match="score failed"):
        amc.prune(adapter(tiny_net, score=labelled_score), **data, input_size=8)


def test_a_score_that_is_nan_only_for_pruned_models_loses_nothing(tiny_net, tiny_images):
    def score(_, results):
        same = all(torch.allclose(y.cpu(), tiny_net(x.cpu()), atol=0.05) for y, x in results)
        return 1.0 if same else math.nan

    mine = adapter(tiny_net, score=score)
    result = amc.prune(mine, tiny_images[:64], flops=0.2, episodes=2, recover=False)
    assert [episode.error for episode in result.episodes] == [1, 1]
    assert result.summary.models["pruned"].score is None
