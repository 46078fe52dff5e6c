"""`gymnasium.make`: the env for a model, its data and one budget."""

from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from amc.envs.problem import Problem
from amc.envs.pruning import ChannelPruningEnv
from amc.errors import AmcError
from amc.model.device import working
from amc.settings import Settings
from amc.storage.run import Run
from amc.workflows.prune import prepare
from amc.workflows.request import Inputs

INPUTS = ("weights", "input_size", "mean", "std")


def make_env(
    model: Any, data: Any = None, *, render_mode: str | None = None, **options: Any
) -> ChannelPruningEnv:
    """`model` may also be a `Problem`. The env draws nothing, so any `render_mode` is ignored:
    stable-baselines3's `make_vec_env` asks every env for "rgb_array"."""
    if isinstance(model, Problem):
        if options:
            raise AmcError(f"a Problem is already prepared, so it takes no {next(iter(options))}")
        return ChannelPruningEnv(model)
    given = {x: options.pop(x) for x in INPUTS if x in options}
    known = {*INPUTS, *(field.name for field in fields(Settings))} - {"recover"}
    for name in options.keys() - known:
        # To a TypeError, Gymnasium would add the whole model and the data.
        close = get_close_matches(name, known, 1, 0.75)
        raise AmcError(
            f"the env has no option {name!r}" + "".join(f"; did you mean {x}?" for x in close)
        )
    settings = Settings(**options, recover=False)
    if len(settings.budgets()) != 1:
        raise AmcError("an env has one budget: neither several values nor max_drop")
    with working(settings.seed, settings.device):
        _, pruner, [limits] = prepare(Inputs(model=model, data=data, **given), settings, Run())
        budget = pruner.budget(limits, pruner.best_size(limits))
        return ChannelPruningEnv(pruner.pose(budget, pruner.scorer.at(budget.size)))
