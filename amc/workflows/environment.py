"""`gymnasium.make`: the env for a model, its data and one budget."""

from dataclasses import fields, replace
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


def make_env(
    model: Any, data: Any = None, *, render_mode: str | None = None, **options: Any
) -> ChannelPruningEnv:
    """`model` may also be a `Problem`. The env draws nothing, so any `render_mode` is ignored:
    stable-baselines3's `make_vec_env` asks every env for "rgb_array"."""
    if isinstance(model, Problem):
        return ChannelPruningEnv(model)
    names = [[field.name for field in fields(kind)] for kind in (Inputs, Settings)]
    for name in options.keys() - {*names[0], *names[1]}:
        # To a TypeError, Gymnasium would add the whole model and the data.
        close = get_close_matches(name, names[0] + names[1], 1, 0.75)
        raise AmcError(
            f"the env has no option {name!r}" + "".join(f"; did you mean {x}?" for x in close)
        )
    inputs = Inputs(model=model, data=data, **{x: options.pop(x) for x in names[0] if x in options})
    settings = replace(Settings(**options), recover=False)
    if len(settings.budgets()) != 1:
        raise AmcError("an env has one budget: neither several values nor max_drop")
    with working(settings.seed, settings.device):
        _, pruner, [limits] = prepare(inputs, settings, Run())
        budget = pruner.budget(limits, pruner.best_size(limits))
        return ChannelPruningEnv(pruner.pose(budget, pruner.scorer.at(budget.size)))
