"""Share the samples out among the phases of a run."""

from dataclasses import dataclass

import numpy as np

from amc.data.samples import Samples
from amc.plan import Plan


@dataclass(frozen=True)
class Splits:
    """The first five never overlap."""

    check: Samples
    """For the reported figures only."""
    selection: Samples
    """Decides between finalists, and whether recovery helped."""
    decision: Samples
    """Decides how small a model `max_drop` allows. Otherwise it is empty."""
    reward: Samples
    calibration: Samples
    training: Samples
    """For recovery: everything but the first three."""


def split(samples: Samples, plan: Plan, seed: int) -> Splits:
    """Split at random, since data often comes sorted by class."""
    order = np.random.default_rng(seed).permutation(len(samples))
    sizes = [plan.check, plan.selection, plan.decision, plan.reward, plan.calibration]
    *parts, _ = np.split(order, np.cumsum(sizes))
    return Splits(*(samples[part] for part in (*parts, order[sum(sizes[:3]) :])))
