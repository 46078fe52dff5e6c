"""What tracing finds: which channels must go together, and the layers that they pass through.

A *bundle* is a set of channels that can only be removed together, such as channel 7 of every
tensor in a residual stream. Bundles are numbered from 0; `FIXED` marks a channel that stays.
A *group* is the bundles that occur in the same places, so that cost depends only on how many of
them are kept: its *width*.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
FIXED = -1


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or linear layer. A module that is used twice is one layer."""

    weight: str
    """The weight's name in `named_parameters()`."""
    bias: str | None
    kind: Literal["conv", "transposed", "linear"]
    groups: int
    depthwise: bool
    """Each output reads one input channel and goes with it, so there is nothing to refit."""
    inputs: Ids
    """The bundle of each input channel, over all convolution groups."""
    outputs: Ids
    """The bundle of each output channel."""
    norm: str | None
    """The batch-norm module that alone reads this layer's output, and reads nothing else."""
    flops: int
    """Multiply-accumulates a sample in eval mode, over all calls; 0 if only training runs it."""
    size: tuple[int, int]
    """Height and width of the input; (1, 1) for a vector."""
    stride: int
    kernel: int


@dataclass(frozen=True, eq=False)
class Group:
    """Bundles that are interchangeable as far as shapes and cost go."""

    name: str
    bundles: Ids
    """Shape (parts, bundles a part). Equally many must be kept in each part."""
    widths: tuple[int, ...]
    """The legal numbers of bundles to keep, ascending. The last is all of them."""
    channels: int
    """How many of the producer's output channels belong to this group."""
    producer: Layer
    """The first layer that produces these channels."""
