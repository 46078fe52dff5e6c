"""Samples from tensors, datasets, loaders, image folders and arrays."""

from amc.data.batches import Batch, Forward
from amc.data.samples import MIN_SAMPLES, Samples

__all__ = ["MIN_SAMPLES", "Batch", "Forward", "Samples"]
