"""Samples from tensors, datasets, loaders, image folders and arrays."""

from amc.data.batches import Batch
from amc.data.samples import MIN_SAMPLES, Samples

__all__ = ["MIN_SAMPLES", "Batch", "Samples"]
