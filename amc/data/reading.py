"""Samples are read lazily, and a bad one must not end a run that is far along."""

from collections.abc import Iterable

import numpy as np

from amc.data.batches import Batch
from amc.data.samples import CHUNK, Samples
from amc.errors import AmcError
from amc.progress import Progress

MAX_FAILURES = 20
"""Batches in a row. Then the data has gone, and the run stops while it can still be resumed."""


def read_ahead(parts: Iterable[Samples], progress: Progress, phase: str) -> None:
    """Name any bad image now, and raise for any other bad sample. The cache keeps what fits."""
    chunks = [part[i : i + CHUNK] for part in parts for i in range(0, len(part), CHUNK)]
    for chunk in progress.track(chunks, phase):
        chunk.batch()
        tell_skipped(chunk, progress)


def tell_skipped(samples: Samples, progress: Progress) -> None:
    """Name the bad images that have turned up since the last call."""
    for note in samples.skipped.news():
        progress.note(note)


def passing_over_bad(samples: Samples, progress: Progress) -> Samples:
    """For more samples than were read ahead: a batch that raises gives way to the first."""

    failures = 0

    def fetch(positions: np.ndarray) -> Batch:
        nonlocal failures
        try:
            batch, failures = samples[positions].batch(), 0
            return batch
        except AmcError as error:
            if (failures := failures + 1) > MAX_FAILURES:
                raise
            progress.note(f"A batch was skipped: {error}")
            return samples[: len(positions)].batch()
        finally:
            tell_skipped(samples, progress)

    return Samples(fetch, range(len(samples)))
