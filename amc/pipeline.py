"""A whole run: examine, prepare, draft a model for each budget, conclude."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from amc.artifacts.folder import check_writable, free_path
from amc.conclusion import conclude
from amc.cost.model import Limits
from amc.data import Samples
from amc.data.reading import read_ahead
from amc.data.splits import Splits
from amc.drafting import Draft, Drafter
from amc.envs.adapters import Adapter, resolve
from amc.envs.preparation import Prepared, gather
from amc.envs.subject import examine
from amc.errors import AmcError
from amc.pacing import Pace, TimedPace
from amc.plan import Plan, make_plan
from amc.progress import SILENT, Progress, Stopwatch
from amc.result import Result
from amc.runtime import working
from amc.settings import Settings, is_several
from amc.tolerance import within_drop


def prune(
    model: str | nn.Module | Adapter,
    data: Any = None,
    *,
    test_data: Any = None,
    weights: str | Path | None = None,
    input_size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **settings: Any,
) -> Any:
    """Prune a copy of `model` to a budget. The other keywords are the fields of `amc.Settings`.

    `data` and `test_data` are each a path, a tensor of inputs, a Dataset or a DataLoader. Without
    `data`, images are synthesised from the model. `test_data` is used only for the final figures.

    Returns a `Result` or, where a budget is a list, a list of them in the same order.
    """
    checked = Settings(**settings)
    with working(checked.seed, checked.device):
        results = run(resolve(model, weights, input_size, mean, std), data, test_data, checked)
    return results if any(map(is_several, settings.values())) else results[0]


def run(
    adapter: Adapter, data: Any, test_data: Any, settings: Settings, progress: Progress = SILENT
) -> list[Result]:
    with working(settings.seed, settings.device):
        watch = Stopwatch(progress)
        _check_tensorboard(settings.tensorboard)
        samples = adapter.samples(data)
        test = None if test_data is None else adapter.samples(test_data, test=True)
        subject = examine(adapter, samples, settings, test, watch)
        for note in dict.fromkeys(n for s in (samples, test) if s is not None for n in s.notes):
            progress.note(note)
        if settings.time_limit is None:
            pace = Pace(make_plan(subject.graph, samples, settings), settings, watch)
        else:
            pace = TimedPace(subject, samples, test, settings, watch)

        if test is not None:
            read_ahead([test], watch, "read test data")
        splits = gather(subject, samples, pace.plan, settings.seed, watch)
        if samples is not None:
            read_ahead(_sure_to_be_used(splits, pace.plan, settings), watch, "read data")
        drafter = Drafter(Prepared(subject, splits, pace.plan, settings, watch), pace)
        if settings.max_drop is None:
            drafts = _draft_each(drafter, subject.costing.budgets)
        else:
            drafts = [within_drop(drafter, settings.max_drop)]
        return conclude(adapter, drafter, drafts, test)


def _draft_each(drafter: Drafter, budgets: list[Limits]) -> list[Draft]:
    """The middle budget goes first, since what the agent learns there serves the others."""
    order = sorted(range(len(budgets)), key=lambda i: sum(budgets[i].values()))
    order.insert(0, order.pop(len(order) // 2))
    drafts = {i: drafter.draft(budgets[i]) for i in order}
    return [drafts[i] for i in range(len(budgets))]


def _check_tensorboard(folder: str | None) -> None:
    if folder is not None:
        if find_spec("tensorboard") is None:
            raise AmcError("--tensorboard needs that package: pip install tensorboard")
        check_writable(free_path(Path(folder, "run").expanduser()))


def _sure_to_be_used(splits: Splits, plan: Plan, settings: Settings) -> list[Samples]:
    whole = settings.recover and plan.recovery_steps * plan.chunk >= len(splits.training)
    rest = [splits.training] if whole else [splits.reward, splits.calibration]
    return [splits.check, splits.selection, splits.decision, *rest]
