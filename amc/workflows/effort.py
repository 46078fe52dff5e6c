"""How much effort each phase gets.

The counts follow from the model's cost and the data's size, never from the clock, so that a seed
repeats. Only a time limit brings the clock in.
"""

import json
import math
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from amc.graph import ChannelGraph
from amc.settings import Settings

CHUNK = 8
"""The usual samples in a batch."""

MAX_BATCH_VALUES = 2**26
"""In the largest activation of any batch."""
REFERENCE_WORK = 8.2e8
"""The `work` of a model, such as MobileNetV2 at 224 pixels, that gets an effort of 1."""


@dataclass(frozen=True)
class Plan:
    """Counts of samples, except where the name says otherwise."""

    chunk: int
    """Samples in a batch: more than `CHUNK` for a model so small that overhead would dominate."""
    batch: int
    """Samples that a candidate runs at once, where it is scored on many: a number of chunks."""
    synthetic: int
    calibration: int
    gradient: int
    """Calibration samples that also run backward."""
    renorm: int
    """Calibration samples that a finished model's batch norms are matched on."""
    sequential: int
    """Calibration samples for the refit in sequence, which takes one batch; 0 if too few fit."""
    reward: int
    probe: int
    """Reward samples for each sensitivity probe."""
    episode: int
    """Reward samples for each episode."""
    selection: int
    check: int
    episodes: int
    recovery_steps: int
    decision: int = 0
    """For judging the drop under `max_drop`."""

    @property
    def fresh(self) -> int:
        """The most training samples on which the winner of a search meets the sensitivity rule."""
        return 4 * self.selection


def work(graph: ChannelGraph) -> float:
    """Roughly how long a sample takes, in multiply-accumulates: moving activations costs too."""
    activations = sum(len(x.outputs) * math.prod(x.size) / x.stride**2 for x in graph.layers)
    return sum(term.flops for term in graph.terms) + 75 * activations


def default_effort(graph: ChannelGraph) -> float:
    """A model that is 16 times as slow gets an eighth of the samples, and so twice the time."""
    return min((REFERENCE_WORK / work(graph)) ** 0.75, 4)


def make_plan(
    graph: ChannelGraph, data: Sized | None, settings: Settings, boost: float = 1.0
) -> Plan:
    """The plan for `data`; None means that it will be synthesised. `boost` scales the effort."""
    effort, groups = boost * default_effort(graph), max(len(graph.groups), 1)
    synthetic = 0 if data else max(64, int(min(192 * effort, 1024)) // CHUNK * CHUNK)
    samples = len(data) if data else synthetic
    chunk = CHUNK * (4 if default_effort(graph) > 2.5 and samples >= 1024 else 1)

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


def plan_as_before(path: Path, graph: ChannelGraph, samples: Sized) -> tuple[Plan, int]:
    """A plan and a seed that, on the run's own data, hold out the samples that the run did."""
    plan = make_plan(graph, samples, Settings())
    with suppress(OSError, ValueError, KeyError):  # only the checkpoint itself has to be there
        results, settings = (
            json.loads((path / f"{x}.json").read_bytes()) for x in ("results", "settings")
        )
        counts, seed = results["counts"], int(results.get("split_seed", settings["seed"]))
        held_out = {name: int(counts[name]) for name in ("check", "selection")}
        same = counts.get("samples", len(samples)) == len(samples) and "synthetic" not in counts
        fits = min(held_out.values()) > 0 and sum(held_out.values()) <= len(samples) / 4
        return replace(plan, **held_out) if same and fits else plan, abs(seed)
    return plan, 0
