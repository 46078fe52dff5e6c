"""What `amc.prune` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from amc.settings import Settings
from amc.summary import Episode, Summary

if TYPE_CHECKING:
    from amc.envs.adapters import Adapter


@dataclass(frozen=True, eq=False)
class Result:
    """A pruned model, and how it came about."""

    model: nn.Module = field(repr=False)
    """The original's class, with smaller tensors."""
    original: nn.Module = field(repr=False)
    adapter: Adapter = field(repr=False)
    settings: Settings
    summary: Summary
    kept: dict[str, list[int]] = field(repr=False)
    """The original's indices of the channels that remain, by group."""
    episodes: list[Episode] = field(repr=False)
