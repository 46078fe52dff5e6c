"""Share the samples out among the phases of a run."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from amc import parallel
from amc.data.samples import CHUNK, Samples

MAX_COMPARED = 20_000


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

    def samples(self, decisions: int) -> int:
        """How many samples the phases go through, apart from the search and the recovery."""
        unseen = self.selection + self.decision + self.fresh
        fitted = self.calibration + self.gradient + self.renorm + self.sequential
        return unseen + fitted + self.reward + decisions * self.probe


@dataclass(frozen=True)
class Splits:
    """A run's data. The first five sets never overlap."""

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
    test: Samples | None
    plan: Plan
    seed: int
    """It decided which samples are held out."""
    rare: Samples | None = None
    """Under `max_drop`, more samples of the classes that `decision` has too few of."""

    def __len__(self) -> int:
        return sum(map(len, (self.check, self.selection, self.decision, self.training)))

    def with_rare(self, rows: list[int]) -> "Splits":
        """These rows of `training` become `rare`. Others stand in, so that every size stays."""
        order = np.arange(len(self.training))
        order[rows] = np.resize(np.setdiff1d(order, rows), len(rows))
        training, start = self.training[order], len(self.reward)
        reward, calibration = training[:start], training[start : start + len(self.calibration)]
        rare = self.training[rows]
        return replace(self, reward=reward, calibration=calibration, training=training, rare=rare)

    def unseen(self) -> tuple[Samples, bool, int]:
        """What to report figures on, without any sample that the run has used.

        Returns the samples, whether they are `test`'s, and how many of `test` were used. Test data
        that is mostly the run's own data gives way to `check`. All of both must have been read.
        """
        used, test = self._used(), self.test
        shared = used.intersection(test.digests()) if test else set()
        if test and _tells_apart(test):
            mostly = 2 * len(shared) > min(len(used), len(test))
            if shared and not mostly:  # a resumed run has not read again all that it trained on
                deque(self.training[:MAX_COMPARED].batches(CHUNK), maxlen=0)
            rest = _without(test, self._used())
            if len(rest) and not mostly:
                return rest, True, len(test) - len(rest)
            return replace(self, test=None).unseen()[0], False, len(test) - len(rest)
        if test:
            return test, True, 0
        rest = _without(self.check, used)
        return rest if len(rest) and _tells_apart(self.check) else self.check, False, 0

    def _used(self) -> set[bytes | None]:
        parts = self.selection, self.decision, self.training, self.rare
        own = {digest for part in parts if part for digest in part.digests()}
        return own.union(*parallel.gather(own)) - {None}


def _without(samples: Samples, digests: set[bytes | None]) -> Samples:
    return samples[[i for i, digest in enumerate(samples.digests()) if digest not in digests]]


def _tells_apart(samples: Samples) -> bool:
    """Inputs that take only a few values, such as categories, recur without being copies."""
    return 2 * len(set(samples.digests())) > len(samples)


def split(samples: Samples, plan: Plan, seed: int, test: Samples | None = None) -> Splits:
    """Split at random, since data often comes sorted by class."""
    order = np.random.default_rng(seed).permutation(len(samples))
    sizes = [plan.check, plan.selection, plan.decision, plan.reward, plan.calibration]
    *parts, _ = np.split(order, np.cumsum(sizes))
    check, selection, decision, reward, calibration = (samples[part] for part in parts)
    training = samples[order[sum(sizes[:3]) :]]
    return Splits(check, selection, decision, reward, calibration, training, test, plan, seed)
