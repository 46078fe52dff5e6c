"""The ways to cut a model. A new one is a file in this folder, and a line in `CUTS`."""

from amc.pruning.cuts.base import Cut, CutInputs
from amc.pruning.cuts.channels import Channels

CUTS: dict[str, type[Cut]] = {
    "channels": Channels,
}
"""In the order in which they are applied. Channels come first, and copy the model."""

__all__ = ["CUTS", "Channels", "Cut", "CutInputs"]
