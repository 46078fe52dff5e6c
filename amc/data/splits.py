"""Share the samples out among the phases of a run."""

from dataclasses import dataclass

import numpy as np

from amc.data.samples import Samples
from amc.plan import Plan


@dataclass(frozen=True)
class Splits:
    """The first four never overlap."""

    check: Samples
    """For the reported figures only."""
    selection: Samples
    """Decides between finalists, and whether recovery helped."""
    reward: Samples
    calibration: Samples
    training: Samples
    """For recovery: everything but `check` and `selection`."""


def split(samples: Samples, plan: Plan, seed: int) -> Splits:
    """Split at random, since data often comes sorted by class."""
    order = np.random.default_rng(seed).permutation(len(samples))
    sizes = [plan.check, plan.selection, plan.reward, plan.calibration]
    check, selection, reward, calibration, _ = np.split(order, np.cumsum(sizes))
    training = order[plan.check + plan.selection :]
    return Splits(*(samples[part] for part in (check, selection, reward, calibration, training)))
