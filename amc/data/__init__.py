"""Samples from tensors, datasets, loaders, image folders and arrays."""

from amc.data.batches import Batch, Forward
from amc.data.samples import CHUNK, MIN_SAMPLES, Samples

__all__ = ["CHUNK", "MIN_SAMPLES", "Batch", "Forward", "Samples"]
