"""How much effort each phase gets.

The counts follow from the model's cost and the data's size, never from the clock, so that a seed
repeats. Only a time limit brings the clock in.
"""

import json
import math
import statistics
import time
from collections.abc import Sized
from contextlib import suppress
from dataclasses import asdict, replace

from amc import parallel
from amc.data import CHUNK, Samples
from amc.data.splits import Plan
from amc.errors import AmcError
from amc.model.task import Task
from amc.model.traced import TracedModel
from amc.pruning import synthetic
from amc.settings import Settings
from amc.storage.run import Run
from amc.workflows.inputs import Source

MAX_BATCH_VALUES = 2**26
"""The most values in the largest activation of any batch."""
ATTEMPTS = 3
"""`max_drop` plans for this many models. It makes more only if none has passed."""
PASSES = 3
"""A planned sample costs about this many passes through the original, whichever phase it is in."""
PLANNED_SHARE = 0.3
"""The share of a time limit for the phases that follow the plan. The others follow the clock."""


def default_effort(original: TracedModel) -> float:
    """A model that is 16 times as slow gets an eighth of the samples, and so twice the time."""
    return min(original.speed**0.75, 4)


def make_plan(
    original: TracedModel, data: Sized | None, settings: Settings, boost: float = 1.0
) -> Plan:
    """The plan for `data`; None means that it will be synthesised. `boost` scales the effort."""
    graph = original.graph
    effort, groups = boost * default_effort(original), max(len(graph.groups), 1)
    synthetic = 0 if data else max(64, int(min(192 * effort, 1024)) // CHUNK * CHUNK)
    samples = len(data) if data else synthetic
    chunk = CHUNK * (4 if default_effort(original) > 2.5 and samples >= 1024 else 1)

    def count(usual: float, least_chunks: int, most: float, enough: int = 0) -> int:
        """However slow the model, it gets `enough` where the data allows: fewer would be noise."""
        wanted = max(usual * effort, enough * min(boost, 1))
        return chunk * max(least_chunks, int(min(wanted, most)) // chunk)

    reward = count(128, 1, min(samples / 8, 512), enough=32)
    selection = count(96, 1, min(samples / 12, 384), enough=32)
    check = count(128, 1, min(samples / (16 if synthetic else 10), 512), enough=64)
    decision = 0 if settings.max_drop is None else count(768, 1, samples / 5, enough=128)
    unseen = selection + check + decision
    calibration = count(512, 4, samples - reward - unseen)
    largest = max(
        max(len(x.inputs), len(x.outputs) / x.stride**2) * math.prod(x.size) for x in graph.layers
    )
    sequential = count(256, 0, min(calibration, MAX_BATCH_VALUES / largest, 512))
    # Synthetic images are too few to choose between close policies, so a long search is wasted.
    usual_episodes = 0 if synthetic else min(400 * effort**0.5, 12 * groups + 100)
    return Plan(
        chunk=chunk,
        batch=chunk * min(max(int(MAX_BATCH_VALUES / largest / chunk), 1), 4),
        synthetic=synthetic,
        calibration=calibration,
        gradient=count(256, 2, min(calibration, 512)),
        renorm=count(128, 2, min(calibration, 256)),
        sequential=sequential if sequential >= 32 and not synthetic else 0,
        reward=reward,
        probe=count(600 / groups, 1, min(reward, 64)),
        episode=count(8, 1, min(reward, 32)),
        selection=selection,
        check=check,
        episodes=settings.episodes or int(max(usual_episodes, 100)),
        recovery_steps=int(min(4800 * effort, 32 * (samples - unseen)) / chunk),
        decision=decision,
    )


def plan_as_before(source: Source, original: TracedModel, seed: int) -> tuple[Plan, int]:
    """The default plan, and a seed for the splits. On the data of the run that the model is from,
    they hold out the samples that that run did."""
    plan, samples = make_plan(original, source.samples, Settings()), source.samples
    if source.saved is None or samples is None:
        return plan, seed
    with suppress(OSError, ValueError, KeyError):  # only the checkpoint itself has to be there
        files = (source.saved.path / f"{name}.json" for name in ("results", "settings"))
        results, settings = (json.loads(file.read_bytes()) for file in files)
        counts, seed = results["counts"], int(results.get("split_seed", settings["seed"]))
        held_out = {name: int(counts[name]) for name in ("check", "selection")}
        same = counts.get("samples", len(samples)) == len(samples) and "synthetic" not in counts
        fits = min(held_out.values()) > 0 and sum(held_out.values()) <= len(samples) / 4
        return replace(plan, **held_out) if same and fits else plan, abs(seed)
    return plan, 0


def plan_pruning(
    source: Source, task: Task, original: TracedModel, settings: Settings, run: Run
) -> tuple[Plan, int]:
    """The plan of `amc train`, and a seed for the splits."""
    if settings.time_limit is None:
        plan = make_plan(original, source.samples, settings)
    else:
        plan = _plan_for_deadline(source, task, original, settings, run)
    if source.saved is None:
        return plan, settings.seed
    before, seed = plan_as_before(source, original, settings.seed)
    return replace(plan, check=min(plan.check, before.check)), seed  # only those are still unseen


def seconds_a_sample(source: Source, task: Task, original: TracedModel) -> float:
    """How long one process takes for a pass through the original."""
    samples = source.samples or Samples.of(source.adapter.example(None))
    batch, times = samples[[0] * CHUNK].batch(original.device), []
    for _ in range(3):
        start = time.monotonic()
        outputs = task.forward(original.module, batch)
        task.divergence(outputs, outputs).tolist()  # this waits for a GPU
        times.append(time.monotonic() - start)
    return parallel.broadcast(statistics.median(times) / CHUNK)


def _plan_for_deadline(
    source: Source, task: Task, original: TracedModel, settings: Settings, run: Run
) -> Plan:
    """The largest plan that fits its share of the time. The deadline is moved up by what the final
    measurement will take."""
    models, sample = len(settings.budgets()), seconds_a_sample(source, task, original)
    share = PLANNED_SHARE + 0.2 * (not settings.recover) + 0.15 * (source.samples is None)
    # Converting a model to time it takes several times as long as tracing it.
    timing = parallel.broadcast(6 * run.progress.phases["trace"] + 1 + 6 * settings.batch * sample)
    timings = 1 + max(models, 1) * (1 + 6 * bool(settings.latency))
    plans = (make_plan(original, source.samples, settings, 8 / 1.2**step) for step in range(48))
    whole = run.seconds_left()
    for plan in [Plan(**kept)] if (kept := run.get("plan")) else plans:
        samples = plan.samples(len(original.graph.groups)) * (models or ATTEMPTS)
        planned = (PASSES * samples + synthetic.PASSES * plan.synthetic) * sample / parallel.size()
        measured = len(source.test or range(plan.check)) + plan.renorm
        each = max((1 + max(models, 1)) / parallel.size(), 1)  # a process measures whole models
        closing = 3 * each * measured * sample + timings * timing
        if planned <= share * (left := whole - closing):
            break
    if planned > max(share, 0.5) * left and not kept:
        raise too_short(1.1 * ((settings.time_limit or 0) - left + 2 * planned))
    run.put("plan", asdict(plan))
    run.deadline -= closing
    return plan


def too_short(needed: float) -> AmcError:
    return AmcError(f"the time limit is too short: this run needs {math.ceil(needed)} s")
