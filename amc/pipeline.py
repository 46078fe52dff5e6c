"""A whole run: examine, prepare, draft a model for each budget, conclude."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from amc.artifacts.changes import weights_hash
from amc.artifacts.folder import check_writable, free_path
from amc.artifacts.job import Job
from amc.cluster import hire
from amc.cost.model import Limits
from amc.data import Samples
from amc.data.fingerprint import fingerprint
from amc.data.reading import read_ahead
from amc.data.splits import Splits
from amc.envs.adapters import Adapter, Build, resolve
from amc.envs.preparation import Prepared, gather
from amc.envs.subject import examine
from amc.errors import AmcError
from amc.phases.conclusion import conclude
from amc.phases.drafting import Draft, Drafter
from amc.phases.pacing import Pace, TimedPace
from amc.phases.tolerance import within_drop
from amc.plan import Plan, make_plan
from amc.progress import SILENT, Progress, Stopwatch
from amc.result import Result
from amc.runtime import working
from amc.settings import Settings, is_several


def prune(
    model: str | nn.Module | Adapter | None = None,
    data: Any = None,
    *,
    test_data: Any = None,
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

    With `out`, the run keeps its work in that folder and is saved there. `resume` continues such a
    run, which remembers its settings and paths but not Python objects.

    Returns a `Result` or, where a budget is a list, a list of them in the same order.
    """
    given = {"model": model, "data": data, "test_data": test_data, "weights": weights}
    given |= {"input_size": input_size, "mean": mean, "std": std}
    with Job(Settings, given | settings, out, resume) as job:
        results = run(job)
        if job.folder:
            job.publish({result.label: result.save for result in results}, results[0].adapter.name)
    return results if results[1:] or any(map(is_several, settings.values())) else results[0]


def run(
    job: Job[Settings], progress: Progress = SILENT, default_folder: bool = False
) -> list[Result]:
    settings, watch = job.settings, Stopwatch(progress)
    with working(settings.seed, settings.device):
        _check_tensorboard(settings.tensorboard)
        adapter = _open_model(job, default_folder)
        build = cache(adapter.build)
        samples, test = _open_data(job, adapter, build, watch)
        with hire(settings.workers, watch, settings.device) as workers:
            journal = job.journal
            subject = examine(adapter, samples, settings, test, watch, journal, build)
            job.check("architecture", lambda: {"architecture": subject.graph.signature()})
            if settings.time_limit is None:
                pace = Pace(make_plan(subject.graph, samples, settings), settings, watch)
            else:
                pace = TimedPace(subject, samples, test, settings, watch, journal)
            if test is not None:
                read_ahead([test], watch, "read test data")
            splits = gather(subject, samples, pace.plan, settings.seed, watch, journal)
            if samples is not None:
                read_ahead(_sure_to_be_used(splits, pace.plan, settings), watch, "read data")

            prepared = Prepared(subject, splits, pace.plan, settings, watch, journal, workers)
            drafter = Drafter(prepared, pace)
            with journal.on_interrupt(drafter.best_so_far):
                if settings.max_drop is None:
                    drafts = _draft_each(drafter, subject.costing.budgets)
                else:
                    drafts = [within_drop(drafter, settings.max_drop)]
                return conclude(adapter, drafter, drafts, test)


def _open_model(job: Job[Settings], default_folder: bool) -> Adapter:
    inputs = job.inputs
    if inputs["model"] is None:
        raise AmcError("name a model to prune, or a run to resume")
    adapter = resolve(*(inputs[name] for name in ("model", "weights", "input_size", "mean", "std")))
    if default_folder:
        job.claim_default(f"{adapter.name}-{job.settings.labels()[0]}")
    return adapter


def _open_data(
    job: Job[Settings], adapter: Adapter, build: Build, progress: Progress
) -> tuple[Samples | None, Samples | None]:
    """The samples and the test samples. A resumed run is refused if any input has changed."""
    data, test_data = job.inputs["data"], job.inputs["test_data"]
    samples = adapter.samples(data, build=build)
    test = adapter.samples(test_data, test=True, build=build)
    for note in dict.fromkeys(n for s in (samples, test) if s is not None for n in s.notes):
        progress.note(note)
    job.check(
        "inputs",
        lambda: {
            "weights": weights_hash(build())[:16],
            "preprocessing": adapter.preprocessing,
            "data": fingerprint(data, samples),
            "test data": fingerprint(test_data, test),
        },
    )
    return samples, test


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
