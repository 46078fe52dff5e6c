"""Who does the work that is a sum over images: this process, or Ray workers."""

from amc.cluster.workers import Workers, hire

__all__ = ["Workers", "hire"]
