"""`amc finetune`: the recovery's loop for longer, on a saved run."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc.artifacts.changes import weights_hash
from amc.copying import clone
from amc.data.fingerprint import fingerprint
from amc.data.reading import passing_over_bad, read_ahead
from amc.data.splits import Splits, split
from amc.envs.adapters import Adapter
from amc.envs.costing import View
from amc.envs.scoring import default_error, score
from amc.envs.subject import Traced, check_above_chance, examine_model
from amc.errors import AmcError
from amc.job import Job
from amc.measure import measure
from amc.plan import Plan, default_effort, plan_as_before
from amc.progress import SILENT, Progress, Stopwatch
from amc.pruning.evaluator import Chunk
from amc.pruning.kept import mask_of
from amc.pruning.statistics import calibrate
from amc.result import Pruned, Result
from amc.runs import SavedRun
from amc.runtime import fast, restore_like, working
from amc.settings import Error, Tuning
from amc.summary import Summary
from amc.training.distil import Student, Teacher, Weights
from amc.training.loop import Recipe, Schedule, Trainer, overwrite
from amc.training.optimizer import WhitenedAdam
from amc.training.resuming import resumably
from amc.training.team import Team, joined, own_device

RECIPE = Recipe(
    rate=3e-3,
    weights=Weights(labels=0.02),
    augmentation="strong",
    tolerated_rise=1.5,
    mixed_precision=True,
)
CHECKS = 10
"""How often the held-out samples are scored."""
USUAL_SAMPLES, MAX_EPOCHS = 20_000, 100
"""Without a limit, a model of effort 1 is shown this many samples."""
SAVING_SECONDS = 4.0


def finetune(
    path: str | Path | None = None,
    data: Any = None,
    *,
    test_data: Any = None,
    model: str | nn.Module | Adapter | None = None,
    weights: str | Path | None = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    **settings: Any,
) -> Result | None:
    """Train the run at `path` further. The other keywords are the fields of `amc.Tuning`.

    `model` and `weights` are the original, as for `amc eval`. `out` and `resume` are as for
    `amc.prune`. Under torchrun, only the first process gets a result.
    """
    given = {"run": path, "data": data, "test_data": test_data, "model": model, "weights": weights}
    with joined() as team, Job(Tuning, given | settings, out, resume, team.rank == 0) as job:
        result = tune(job, team)
        if result and job.folder:
            job.publish({result.label: result.save}, result.adapter.name)
    return result


def tune(
    job: Job[Tuning], team: Team, progress: Progress = SILENT, default_folder: bool = False
) -> Result | None:
    settings, inputs, watch = job.settings, job.inputs, Stopwatch(progress)
    if inputs["run"] is None:
        raise AmcError("name the run to fine-tune, or one to resume")
    path, device = Path(inputs["run"]).expanduser(), own_device(settings.device)
    if path.is_file():
        raise AmcError(f"{path} is no run folder: fine-tune a run first, and compress it after")
    with working(settings.seed, device):
        run = SavedRun(path, inputs["model"], inputs["weights"])
        adapter = run.adapter_of_original()
        if (samples := run.samples(inputs["data"], watch)) is None:
            raise AmcError("fine-tuning needs real samples: give --data")
        test = (
            None if inputs["test_data"] is None else run.samples(inputs["test_data"], watch, True)
        )
        subject = examine_model(adapter, samples, device, test, watch)
        if team.agree(len(samples)) != len(samples):
            raise AmcError("the processes have different data: each needs all of it")
        if default_folder:
            job.claim_default(f"{path.resolve().name}-finetuned")
        job.check(
            {
                "weights to fine-tune": lambda: weights_hash(run.pruned)[:16],
                "data": partial(fingerprint, inputs["data"], samples),
                "test data": partial(fingerprint, inputs["test_data"], test),
            }
        )
        plan, seed = plan_as_before(path, subject.graph, samples)
        splits = split(samples, plan, seed)
        check_above_chance(subject, splits.training)
        unseen = test or splits.check
        read_ahead([unseen] * job.leader, watch, "read test data" if test else "read data")

        def finished(model: nn.Module) -> Pruned:
            model, sizes = restore_like(clone(model), subject.original), run.checkpoint.resolution
            small, native = (sizes["pruned"], sizes["original"]) if sizes else (None, None)
            return Pruned(model, subject.original, adapter, run.checkpoint.kept, small, native)

        best, counts = _train(subject, run, splits, plan, len(unseen), job, team, watch, finished)
        if not job.leader:
            return None
        with job.journal.on_interrupt(lambda: finished(best).write):
            models = {"pruned": run.pruned, "finetuned": best}
            sizes = dict.fromkeys(models, run.size)
            figures = measure(adapter, subject.model, models, unseen, subject.device, watch, sizes)
        kept, groups = run.checkpoint.kept, subject.graph.groups
        summary = Summary(
            models=figures,
            metric=adapter.metric,
            measured_on="test" if test else "held-out",
            samples=len(unseen.without_skipped()),
            widths={g.name: (len(kept[g.name]), g.channels) for g in groups if g.name in kept},
            frozen=subject.graph.frozen,
            counts={"samples": len(samples), "selection": plan.selection, "check": plan.check}
            | counts,
            seconds=watch.seconds(),
            split_seed=seed,
        )
        return Result(
            **vars(finished(best)),
            settings=settings,
            summary=summary,
            episodes=[],
            label="finetuned",
        )


def _train(
    subject: Traced,
    run: SavedRun,
    splits: Splits,
    plan: Plan,
    to_measure: int,
    job: Job[Tuning],
    team: Team,
    progress: Progress,
    finished: Callable[[nn.Module], Pruned],
) -> tuple[nn.Module, dict[str, int]]:
    """The best model on the selection set, which may be the run's own, and the effort spent."""
    adapter, graph, settings = subject.adapter, subject.graph, job.settings
    view, keep = View(adapter, run.size, graph), mask_of(graph, run.checkpoint.kept)
    start = time.monotonic()
    batches = splits.selection.batches(plan.chunk, subject.device)
    chunks = [Chunk(batch, adapter.forward(subject.model, batch), []) for batch in batches]
    best = fast(clone(run.pruned), subject.device, lambda m: view.forward(m, chunks[0].batch))

    # Distance alone overlooks how sure a classifier is, and divergence hangs on a few samples.
    errors: list[Error] = (
        ["metric"] if default_error(adapter) == "metric" else ["distance", "divergence"]
    )

    def error_of(model: nn.Module) -> torch.Tensor:
        outputs = [view.forward(model, chunk.batch) for chunk in chunks]
        return torch.tensor(
            math.prod(score(adapter, x, outputs, chunks).error for x in errors) ** (1 / len(errors))
        )

    given = error_of(best.requires_grad_(False))
    closing = 2 * (time.monotonic() - start) * (1 + to_measure / plan.selection) + SAVING_SECONDS

    def seconds_left() -> float:
        left = job.start + (settings.time_limit or math.inf) - time.monotonic() - closing
        if team.agree(left <= 0 and not job.journal.get("finetune")):
            needed = math.ceil(2 * ((settings.time_limit or 0) - left))
            raise AmcError(f"the time limit is too short: this run needs {needed} s")
        return left

    seconds_left()
    count, generator = plan.renorm // plan.chunk, torch.Generator().manual_seed(settings.seed)
    samples = passing_over_bad(splits.training, progress)
    batches = progress.track(
        samples[: plan.renorm].batches(plan.chunk, subject.device), "calibrate", count
    )
    found = calibrate(subject.model, graph.layers, adapter.forward, batches, count, 0, generator)
    teacher = Teacher(adapter, subject.model, graph.layers, subject.differentiable)
    student = Student(best, teacher, keep, run.size)
    optimizer = WhitenedAdam(student.model, found.values(), keep)
    del found
    batch = _batch_size(settings, plan, subject.device, team, len(samples))
    recipe = replace(RECIPE, batch=batch, rate=RECIPE.rate * (batch / plan.chunk) ** 0.25)
    trainer = Trainer(student, optimizer, samples, recipe, settings.seed, team)

    epoch = len(samples) // batch
    steps = math.inf if settings.epochs is None else math.ceil(settings.epochs * epoch)
    if settings.epochs is None and settings.time_limit is None:
        steps = min(math.ceil(USUAL_SAMPLES * default_effort(graph) / batch), MAX_EPOCHS * epoch)
    least, checked, parameters = given.clone(), torch.tensor(0), list(best.parameters())

    def check() -> None:
        if (error := error_of(student.model)) < least:
            overwrite([least, *parameters], [error, *student.model.parameters()])
        progress.status(f"held-out error {given:.4f} at the start, {least:.4f} at best")

    def so_far() -> Callable[[Path], None]:
        with torch.no_grad():
            check()
        return finished(best).write

    others = [*optimizer.tensors(), least, checked, *parameters]
    schedule = Schedule(steps, seconds_left())
    with job.journal.on_interrupt(so_far):
        for done in resumably(trainer, schedule, others, job.journal, "finetune", progress):
            if job.leader and int(done * CHECKS) > checked:
                checked.fill_(int(done * CHECKS))
                check()
    if least == given:
        progress.note("Fine-tuning did not help on samples that it had not seen: the model stays.")
    return best, {"training": len(samples), "batch": batch, "steps": trainer.steps}


def _batch_size(settings: Tuning, plan: Plan, device: torch.device, team: Team, most: int) -> int:
    """Each process takes as many samples, in pairs."""
    unit, usual = 2 * team.size, plan.chunk if device.type == "cpu" else max(plan.batch, 32)
    batch = settings.batch_size or -(-usual // unit) * unit
    if batch % unit or batch > most:
        raise AmcError(f"the batch size must be a multiple of {unit}, and at most {most}")
    return batch
