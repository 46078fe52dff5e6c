"""Who does the work that is a sum over images: this process, or Ray workers."""

from amc.cluster.hiring import hire
from amc.cluster.workers import Workers

__all__ = ["Workers", "hire"]
