"""Every model reaches the environment as an `Adapter`; `resolve` makes one from what users have."""

from amc.envs.adapters.base import Adapter, Build
from amc.envs.adapters.named import rebuild
from amc.envs.adapters.user import resolve

__all__ = ["Adapter", "Build", "rebuild", "resolve"]
