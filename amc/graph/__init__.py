"""Which channels of a model must go together, and how to cut them out."""

from amc.graph.channels import FIXED, Group, Layer
from amc.graph.graph import ChannelGraph
from amc.graph.tracing import trace

__all__ = ["FIXED", "ChannelGraph", "Group", "Layer", "trace"]
