"""`amc finetune`: the recovery's loop for longer, on a saved run."""

from pathlib import Path
from typing import Any

from torch import nn

from amc.cost.budgets import View
from amc.data.fingerprint import fingerprint
from amc.data.reading import read_ahead
from amc.data.resizing import resized
from amc.data.splits import split
from amc.envs.adapters import Adapter
from amc.errors import AmcError
from amc.graph.copying import clone
from amc.graph.transient import find_transient
from amc.model.device import restore_like, working
from amc.model.traced import examine_model, settled
from amc.parallel import Team, joined, own_device
from amc.progress import SILENT, Progress, Stopwatch
from amc.pruning.kept import mask_of
from amc.result import Pruned, Result
from amc.settings import Tuning
from amc.storage.changes import weights_hash
from amc.storage.run import Job
from amc.workflows.effort import plan_as_before
from amc.workflows.saved import SavedRun
from amc.workflows.summary import Unseen
from amc.workflows.tuning import Tuner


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
        adapter, original = run.original()
        if (samples := run.samples(inputs["data"], watch)) is None:
            raise AmcError("fine-tuning needs real samples: give --data")
        test = run.samples(inputs["test_data"], watch, test=True)
        subject = examine_model(adapter, samples, device, test, watch, build=lambda: original)
        fingerprints = {
            "weights to fine-tune": weights_hash(run.pruned)[:16],
            "architecture": subject.graph.signature(),
            "data": fingerprint(inputs["data"], samples),
            "test data": fingerprint(inputs["test_data"], test),
        }
        if team.agree(fingerprints) != fingerprints:
            raise AmcError("the processes have different data or models: each needs all of both")
        if default_folder:
            job.claim_default(f"{path.resolve().name}-finetuned")
        job.check("inputs", lambda: fingerprints)
        plan, seed = plan_as_before(path, subject.graph, samples)
        splits = split(samples, plan, seed)
        subject = settled(subject, splits, test, watch)
        read_ahead([splits.check] * job.leader, watch, "read data")
        if test:
            read_ahead([test] * job.leader, watch, "read test data")

        find_transient(run.pruned, adapter.forward, resized(adapter.example(samples), run.size))
        tuner = Tuner(job, subject, splits, plan, team, watch)
        best = tuner.start(
            run.pruned,
            View(subject.task.forward, run.size, subject.graph),
            len(test or splits.check),
        )

        def finished() -> Pruned:
            model, sizes = restore_like(clone(best.model), original), run.checkpoint.resolution
            small, native = (sizes["pruned"], sizes["original"]) if sizes else (None, None)
            return Pruned(model, original, adapter, run.checkpoint.kept, small, native)

        with job.journal.on_interrupt(lambda: finished().write):
            counts = tuner.train(best, mask_of(subject.graph, run.checkpoint.kept))
            if not job.leader:
                return None
            models = {"pruned": run.pruned, "finetuned": best.model}
            unseen = Unseen.of(subject, splits, test, synthetic=False)
            figures = unseen.measure(models, watch, dict.fromkeys(models, run.size))
        kept, groups = run.checkpoint.kept, subject.graph.groups
        summary = unseen.summary(
            figures,
            widths={g.name: (len(kept[g.name]), g.channels) for g in groups if g.name in kept},
            frozen=subject.graph.frozen,
            counts={"samples": len(samples), "selection": plan.selection, "check": plan.check}
            | counts,
            seconds=watch.seconds(),
            split_seed=seed,
        )
        return Result(
            **vars(finished()),
            settings=settings,
            summary=summary,
            episodes=[],
            label="finetuned",
        )
