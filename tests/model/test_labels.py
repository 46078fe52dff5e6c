"""Labels that are not the model's classes give no accuracy, and honest mistakes are left alone."""

import numpy as np
import pytest
import torch
from support.runs import Notes
from torch import nn

from amc import AmcError
from amc.data import Samples
from amc.data.classes import guessing, misnumbered
from amc.model.checks import settle_and_check
from amc.model.task import Task
from amc.workflows.measure import measure

CPU = torch.device("cpu")
ANSWERS = torch.arange(120) % 5


def labelled(labels):
    """For a model that passes its inputs on, and so gives `ANSWERS`."""
    return Samples.of((torch.eye(5)[ANSWERS], labels))


@pytest.mark.parametrize("numbering", [[0, 1, 2, 4, 3], [0, 1, 4, 2, 3]])
def test_classes_in_another_order(numbering):
    task, model, notes = Task(lambda model, batch: model(batch[0])), nn.Identity(), Notes()
    task = settle_and_check(task, model, labelled(ANSWERS), CPU, "data", notes).task
    samples = labelled(torch.tensor(numbering)[ANSWERS])
    with pytest.raises(AmcError, match=r"24 of 24 samples labelled \d.*not numbered"):
        settle_and_check(task, model, samples, CPU, "data", notes)
    figures = measure(task, model, {"pruned": model}, samples, CPU, notes)
    assert [each.score for each in figures.values()] == [None, None]
    assert "labels are ignored" in notes[0]


@pytest.mark.parametrize("shares", [[1, 1, 1, 1, 1], [90, 4, 3, 2, 1], [98, 2], [1, 0, 0]])
@pytest.mark.parametrize("count", [48, 128, 2000])
def test_a_fair_model_passes_however_uneven_the_classes(shares, count):
    rng, classes = np.random.default_rng(0), len(shares)
    for _ in range(50):
        labels, guesses = rng.choice(classes, (2, count), p=np.divide(shares, sum(shares)))
        answers = np.where(rng.random(count) < 0.6, labels, guesses).tolist()
        assert guessing(labels.tolist(), answers, classes) is None
        assert misnumbered(labels.tolist(), answers) is None


def test_a_class_that_the_model_never_learned_is_no_misnumbering():
    assert misnumbered([0] * 50 + [1] * 50 + [2] * 50, [0] * 100 + [2] * 50) is None


def test_always_naming_the_largest_class_is_guessing():
    assert "class 0 for every one" in guessing([0] * 100 + [1] * 28, [0] * 128, 5)
