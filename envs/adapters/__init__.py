"""Every model reaches the environment as an `Adapter`; `resolve` makes one from what users have."""

from amc.envs.adapters.base import Adapter, Build, task_of
from amc.envs.adapters.named import rebuild
from amc.envs.adapters.user import resolve

__all__ = ["Adapter", "Build", "rebuild", "resolve", "task_of"]
