"""`amc train`: a pruned model for each budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from amc.cost.budgets import CostModel
from amc.cost.latency import fit, probe_timings
from amc.cost.model import Limits
from amc.data.reading import read_ahead
from amc.envs.adapters import Adapter
from amc.errors import AmcError
from amc.model.resolution import Resolutions
from amc.model.task import Task, is_table
from amc.model.traced import TracedModel
from amc.result import Result
from amc.settings import Settings, is_several
from amc.storage.files import check_writable, free_path
from amc.storage.run import Run, Saver
from amc.workflows.effort import plan_pruning
from amc.workflows.inputs import Source, open_inputs, split_data
from amc.workflows.latency import runtime_of
from amc.workflows.max_drop import set_aside_rare, within_drop
from amc.workflows.pruner import Pruner
from amc.workflows.request import Inputs, open_request
from amc.workflows.results import results_of


def prune(
    model: str | Path | nn.Module | Adapter | None = None,
    data: Any = None,
    *,
    test_data: Any = None,
    run: str | Path | None = None,
    weights: str | Path | None = None,
    input_size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    **settings: Any,
) -> Any:
    """Prune a copy of `model` to a budget. The other keywords are the fields of `amc.Settings`.

    `data` and `test_data` are each a path, a tensor of inputs, a Dataset or a DataLoader. Without
    `data`, images are synthesised from the model. `test_data` is used only for the final figures.
    `model` may be the path of a run, which is then pruned again. For a run of your own class, that
    path is `run`, and `model` is an unpruned instance.

    With `out`, the run keeps its work in that folder and is saved there. `resume` continues such a
    run, which remembers its settings and paths but not Python objects.

    Returns a `Result` or, where a budget is a list, a list of them in the same order. Under
    torchrun, only the first process gets them.
    """
    inputs = Inputs(run, model, weights, data, test_data, input_size, mean, std)
    with open_request(Settings, vars(inputs) | settings, out, resume) as request:
        if (results := request.perform(prune_model)) is None:
            return None
        if request.run.folder:
            request.run.publish({r.label: r.save for r in results}, results[0].adapter.name)
    return results if results[1:] or any(map(is_several, settings.values())) else results[0]


def prune_model(inputs: Inputs, settings: Settings, run: Run) -> list[Result]:
    source, pruner, budgets = prepare(inputs, settings, run)

    def best_so_far() -> Saver | None:
        if pruner.best_so_far is None:
            return None
        run.progress.note("Saving the best model so far. Ctrl-C again skips that.")
        best = pruner.best_so_far()
        return source.finished(pruner.original, best.candidate, best.budget.size).write

    with run.on_interrupt(best_so_far):
        if settings.max_drop is not None:
            return results_of(source, pruner, [within_drop(pruner, settings.max_drop)])
        # The middle budget goes first, since what the agent learns there serves the others.
        order = sorted(range(len(budgets)), key=lambda i: sum(budgets[i].values()))
        order.insert(0, order.pop(len(order) // 2))
        solutions = {i: pruner.solve(budgets[i]) for i in order}
        return results_of(source, pruner, [solutions[i] for i in range(len(budgets))])


def prepare(inputs: Inputs, settings: Settings, run: Run) -> tuple[Source, Pruner, list[Limits]]:
    """All that comes before the first budget. Whatever can be refused is, before any slow work."""
    _check_tensorboard(settings.tensorboard)
    source, task, original = open_inputs(inputs, settings, run, trains=settings.recover)
    task = _check_settings(source, task, original, settings)
    costs = _cost_model(source, task, original, settings, run)
    budgets = costs.resolve(settings.budgets())
    plan, seed = plan_pruning(source, task, original, settings, run)
    task, data = split_data(source, task, original, plan, seed, run)
    if settings.max_drop is not None:
        data = set_aside_rare(original, task, data, run.progress)
    if source.samples is not None:
        whole = settings.recover and plan.recovery_steps * plan.chunk >= len(data.training)
        used = [data.training] if whole else [data.reward, data.calibration]
        read_ahead([data.check, data.selection, data.decision, *used], run.progress, "read data")
    return source, Pruner(original, task, data, costs, settings, run, source.adapter.name), budgets


def _check_tensorboard(folder: str | None) -> None:
    if folder is not None:
        if find_spec("tensorboard") is None:
            raise AmcError("--tensorboard needs that package: pip install tensorboard")
        check_writable(free_path(Path(folder, "run").expanduser()))


def _check_settings(source: Source, task: Task, original: TracedModel, settings: Settings) -> Task:
    """Raise unless they suit the model. Asking for a top-k error says that it is a classifier."""
    if not original.graph.groups:
        reason = next((f": {name}: {why}" for name, why in original.graph.frozen.items()), "")
        raise AmcError(f"the model has no channels that can be pruned{reason}")
    outputs = task.forward(original.module, original.example)
    if settings.max_drop and not (is_table(outputs) or task.own_score):
        raise AmcError(
            "--max-drop needs one row of outputs a sample, or an adapter with a score of its own"
        )
    if settings.error not in ("top1", "top5"):
        return task
    if not source.adapter.is_logits(outputs):
        raise AmcError(f"the {settings.error} error needs a model whose outputs are class scores")
    return replace(task, is_logits=source.adapter.is_logits)


def _cost_model(
    source: Source, task: Task, original: TracedModel, settings: Settings, run: Run
) -> CostModel:
    resolutions = Resolutions(original, task.forward, source.adapter.leave_alone)
    asked = settings.budgets()
    costs = CostModel(resolutions, size := resolutions.first(settings.resolution))
    if settings.latency is not None:
        if settings.resolution != "auto":  # the other limits need not wait for the timings
            costs.resolve(asked)
        runtime = runtime_of(settings, original)
        folder = Path(settings.timings).expanduser() if settings.timings else None
        timing = partial(probe_timings, runtime, original, task.forward, folder, run.progress)
        latency, _ = fit(original.graph, runtime.batch, run.cached("timings", timing))
        costs = CostModel(resolutions, size, latency)
    if settings.resolution == "auto":
        costs.add_smaller_sizes(asked, run.progress)
    return costs
