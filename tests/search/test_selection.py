"""Which policy a search ends with."""

from dataclasses import replace

import pytest

import amc
from amc.envs.allocation import sensitivity, uniform
from amc.model.device import working
from amc.progress import SILENT
from amc.search import selection
from amc.storage.run import Run
from amc.workflows import effort
from amc.workflows.effort import make_plan
from amc.workflows.prune import prepare
from amc.workflows.request import Inputs


@pytest.fixture
def posed(tiny_net, tiny_images, monkeypatch):
    monkeypatch.setattr(effort, "make_plan", lambda *args: replace(make_plan(*args), selection=32))
    settings = amc.Settings(flops=0.3, device="cpu")
    with working(0, "cpu"):
        _, pruner, [limits] = prepare(Inputs(model=tiny_net, data=tiny_images), settings, Run())
        yield pruner.pose(pruner.budget(limits, None), pruner.scorer), pruner.scorer


@pytest.mark.parametrize("count", [1, 2, 5])
def test_successive_halving_finds_the_unpruned_model_among_others(posed, count):
    problem, scorer = posed
    policies = [problem.floor, uniform(problem), sensitivity(problem), problem.floor][: count - 1]
    policies.insert(count // 2, problem.full)
    found = selection.successive_halving(policies, scorer, scorer.selection, SILENT)
    assert found.tolist() == problem.full.tolist()


def test_the_search_leaves_the_rule_only_for_a_policy_shown_to_be_better(posed, monkeypatch):
    problem, scorer = posed
    rule = sensitivity(problem)
    for policy, kept in (
        (problem.full, True),
        (problem.floor, False),
        (uniform(problem) // 2, False),
    ):
        monkeypatch.setattr(selection, "successive_halving", lambda *_, winner=policy: winner)
        found = selection.select(problem, [], scorer, SILENT)
        assert found.tolist() == (policy if kept else rule).tolist()
