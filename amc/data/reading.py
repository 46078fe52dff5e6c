"""Samples are read lazily, and a bad one must not end a run that is far along."""

from collections.abc import Iterable

import numpy as np

from amc.data.batches import Batch
from amc.data.samples import Samples
from amc.errors import AmcError
from amc.plan import CHUNK
from amc.progress import Progress


def read_ahead(parts: Iterable[Samples], progress: Progress, phase: str) -> None:
    """Raise now if any sample is bad. What is decoded stays in the cache, so little is wasted."""
    chunks = [part[i : i + CHUNK] for part in parts for i in range(0, len(part), CHUNK)]
    for chunk in progress.track(chunks, phase):
        chunk.batch()


def passing_over_bad(samples: Samples, progress: Progress) -> Samples:
    """For more samples than were read ahead: a batch with a bad one gives way to the first."""

    def fetch(positions: np.ndarray) -> Batch:
        try:
            return samples[positions].batch()
        except AmcError as error:
            progress.note(f"A batch was skipped: {error}")
            return samples[: len(positions)].batch()

    return Samples(fetch, range(len(samples)))
