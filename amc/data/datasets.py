"""Samples from Python objects: tensors, datasets, loaders and iterables of batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from amc.data.batches import Batch, concatenate, nbytes, take, to_columns
from amc.data.samples import Samples
from amc.data.seeding import peek_seed, reseed, seeded
from amc.data.skipping import BadImage
from amc.errors import AmcError, first_line, users_code

CACHE_BYTES = 2**28  # of loaded samples, for one source
MAX_STREAMED, MAX_STREAMED_BYTES = 10_000, 2**30  # read from a source that cannot be indexed
MAX_SAMPLER_KEYS = 2_000_000  # a sampler may be endless

Collate = Callable[[list[Any]], Batch]


def from_object(data: Any) -> Samples:
    """Samples from anything but a path. They are taken as already preprocessed."""
    if isinstance(data, Samples):
        return data
    if isinstance(data, Tensor | np.ndarray | tuple | Mapping):
        return Samples.of(data)
    if isinstance(data, DataLoader):
        return _from_loader(data)
    if isinstance(data, IterableDataset):
        return _from_stream(data, default_collate)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, list):
        return lazy(data.__getitem__, range(len(data)))
    if isinstance(data, Iterable):
        return _from_batches(data)
    raise AmcError(
        f"data must be a path, a tensor, a Dataset or a DataLoader, not {type(data).__name__}"
    )


def lazy(
    load: Callable[[Any], Any],
    keys: Sequence[Any],
    collate: Collate = default_collate,
    notes: Iterable[str] = (),
) -> Samples:
    """Samples that are loaded by key on first use.

    Each has a seed of its own, so random augmentation gives the same sample every time. The cache
    keeps what came first: a run passes over its data in cycles, which would defeat eviction.
    """
    seed = peek_seed()
    cache: dict[int, Any] = {}
    room = CACHE_BYTES

    def item(position: int) -> Any:
        nonlocal room
        if position not in cache:
            reseed(seed + position)
            try:
                with users_code(f"reading sample {keys[position]}"):
                    loaded = load(keys[position])
            except BadImage as bad:
                bad.position = position
                raise
            if (size := nbytes(loaded)) > room:
                return loaded
            cache[position] = loaded
            room -= size
        # Some collate functions write to the samples.
        return tree_map_only(Tensor, Tensor.clone, cache[position])

    def fetch(positions: np.ndarray) -> Batch:
        with seeded(seed), users_code("batching the samples"):
            items = [item(position) for position in positions.tolist()]
            reseed(seed)
            try:
                return collate(items)
            except (RuntimeError, TypeError) as error:
                raise AmcError(
                    "the samples cannot be batched; they must be tensors of one size, or come "
                    f"from a DataLoader with a collate_fn ({first_line(error)})"
                ) from error

    return Samples(fetch, range(len(keys)), notes)


def _from_loader(loader: DataLoader) -> Samples:
    """Read the loader's dataset directly, so that any samples can be collated together."""
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:
        return _from_batches(loader)
    if isinstance(dataset, IterableDataset):
        return _from_stream(dataset, loader.collate_fn)
    sampler: Any = loader.sampler
    if loader.batch_size is not None and type(sampler) in (SequentialSampler, RandomSampler):
        return lazy(dataset.__getitem__, range(len(sampler.data_source)), loader.collate_fn)
    with seeded(peek_seed()):
        drawn = sampler if loader.batch_size else chain.from_iterable(loader.batch_sampler)
        keys = [
            key.item() if isinstance(key, Tensor) else key
            for key in islice(drawn, MAX_SAMPLER_KEYS)
        ]
    # A sample drawn twice would land in two splits that must not overlap.
    keys = list(dict.fromkeys(keys))
    if all(isinstance(key, Integral) for key in keys):
        keys.sort()
    return lazy(dataset.__getitem__, keys, loader.collate_fn)


def _from_stream(dataset: Iterable[Any], collate: Collate) -> Samples:
    items, _, notes = _read(dataset, lambda item: (item, 1))
    return lazy(items.__getitem__, range(len(items)), collate, notes)


def _from_batches(batches: Iterable[Batch]) -> Samples:
    parts, count, notes = _read(batches, to_columns)
    return Samples(partial(take, concatenate(parts)), range(count), notes)


def _read(
    source: Iterable[Any], convert: Callable[[Any], tuple[Any, int]]
) -> tuple[list[Any], int, list[str]]:
    """The items up to the caps, their samples, and any note. `convert` counts each item's."""
    parts: list[Any] = []
    count = size = 0
    with seeded(peek_seed()), users_code("reading the data"):
        for part, samples in map(convert, source):
            if count >= MAX_STREAMED or size >= MAX_STREAMED_BYTES:
                return parts, count, [f"Only the first {count:,} samples of the data were read."]
            parts.append(part)
            count += samples
            size += nbytes(part)
    if not count:
        raise AmcError("the data is empty")
    return parts, count, []
