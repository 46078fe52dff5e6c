"""A whole run: examine, prepare, draft a model for each budget, conclude."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from amc.cluster import hire
from amc.compression.source import Source
from amc.cost.model import Limits
from amc.data import Samples
from amc.data.fingerprint import fingerprint
from amc.data.reading import read_ahead
from amc.data.splits import Splits
from amc.envs.adapters import Adapter
from amc.envs.adapters.named import NamedAdapter
from amc.envs.adapters.options import restore_cropping
from amc.envs.adapters.user import as_given
from amc.errors import AmcError
from amc.model.device import working
from amc.model.traced import examine, settled
from amc.progress import SILENT, Progress, Stopwatch
from amc.result import Result
from amc.settings import Settings, is_several, names_code
from amc.storage.changes import weights_hash
from amc.storage.files import check_writable, free_path
from amc.storage.run import Job
from amc.workflows.conclusion import conclude
from amc.workflows.drafting import Draft, Drafter
from amc.workflows.effort import Plan, make_plan, plan_as_before
from amc.workflows.max_drop import set_aside_rare, within_drop
from amc.workflows.pacing import Pace, TimedPace
from amc.workflows.problems import Prepared, gather
from amc.workflows.saved import open_source, run_path


def prune(
    model: str | nn.Module | Adapter | None = None,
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
    path is `run`, and `model` is the class's unpruned instance. With `out`, the run keeps its work in that folder and is saved there. `resume` continues such a
    run, which remembers its settings and paths but not Python objects.

    Returns a `Result` or, where a budget is a list, a list of them in the same order.
    """
    given = {"run": run, "model": model, "data": data, "test_data": test_data, "weights": weights}
    given |= {"input_size": input_size, "mean": mean, "std": std}
    with Job(Settings, given | settings, out, resume) as job:
        results = run_job(job)
        if job.folder:
            job.publish({result.label: result.save for result in results}, results[0].adapter.name)
    return results if results[1:] or any(map(is_several, settings.values())) else results[0]


def run_job(
    job: Job[Settings], progress: Progress = SILENT, default_folder: bool = False
) -> list[Result]:
    settings, watch = job.settings, Stopwatch(progress)
    with working(settings.seed, settings.device):
        _check_tensorboard(settings.tensorboard)
        path, source = _open_model(job, default_folder)
        adapter, build = source.adapter, lambda: source.model
        samples, test = _open_data(job, source, watch)
        with hire(settings.workers, watch, settings.device) as workers:
            journal = job.journal
            subject = examine(adapter, samples, settings, test, watch, journal, build)
            job.check("architecture", lambda: {"architecture": subject.graph.signature()})
            if settings.time_limit is None:
                pace = Pace(make_plan(subject.graph, samples, settings), settings, watch)
            else:
                pace = TimedPace(subject, samples, test, settings, watch, journal)
            seed = settings.seed
            if path and samples:  # only what the earlier run held out is unseen
                before, seed = plan_as_before(path, subject.graph, samples)
                pace.plan = replace(pace.plan, check=min(pace.plan.check, before.check))
            if test is not None:
                read_ahead([test], watch, "read test data")
            splits = gather(subject, samples, pace.plan, seed, watch, journal)
            no_weights = names_code(job.inputs["model"]) and not (path or job.inputs["weights"])
            subject = settled(subject, splits, test, watch, no_weights)
            if settings.max_drop is not None:
                splits = set_aside_rare(subject, splits, watch)
            if samples is not None:
                read_ahead(_sure_to_be_used(splits, pace.plan, settings), watch, "read data")

            prepared = Prepared(subject, splits, pace.plan, settings, watch, journal, workers)
            drafter = Drafter(prepared, pace, source)
            with journal.on_interrupt(drafter.best_so_far):
                if settings.max_drop is None:
                    drafts = _draft_each(drafter, subject.costing.budgets)
                else:
                    drafts = [within_drop(drafter, settings.max_drop)]
                return conclude(drafter, drafts, test, seed)


def _open_model(job: Job[Settings], default_folder: bool) -> tuple[Path | None, Source]:
    """The model to prune, and the run that it is from, if any."""
    inputs, began = job.inputs, job.journal.get("inputs")
    path, model = inputs["run"] and Path(inputs["run"]).expanduser(), inputs["model"]
    if path is None and (path := run_path(model)):
        model = None
    elif path is None and model is None:
        raise AmcError("name a model to prune, or a run to resume")
    options = (inputs[name] for name in ("weights", "input_size", "mean", "std"))
    source = open_source(path, model, *options)
    if began and began["weights"] != weights_hash(source.model)[:16] and not path:
        source = Source.of_model(as_given(source.adapter))  # version 0.4.0 may have begun the run
    if began and isinstance(source.adapter, NamedAdapter):
        restore_cropping(source.adapter, began["preprocessing"] or {})
    if default_folder:
        name = path.resolve().name if path else source.adapter.name
        job.claim_default(f"{name}-{job.settings.labels()[0]}")
    return path, source


def _open_data(
    job: Job[Settings], source: Source, progress: Progress
) -> tuple[Samples | None, Samples | None]:
    """The samples and the test samples. A resumed run is refused if any input has changed."""
    data, test_data = job.inputs["data"], job.inputs["test_data"]
    samples, test = source.samples(data, progress), source.samples(test_data, progress, test=True)
    job.check(
        "inputs",
        lambda: {
            "weights": weights_hash(source.model)[:16],
            "preprocessing": source.adapter.preprocessing,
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
