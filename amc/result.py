"""What `amc.prune` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from amc.artifacts.checkpoint import MANIFEST, to_json, write_checkpoint, write_json
from amc.artifacts.folder import DEFAULT_PARENT, free_path, staged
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

    def save(self, path: str | Path | None = None) -> Path:
        """Write a run folder that `amc.load` opens, and return its path.

        `path` must be new or empty. By default it is `checkpoints/<model>-flops<percent>`, with a
        number added if that is taken.
        """
        adapter = self.adapter
        if path is None:
            path = free_path(DEFAULT_PARENT / f"{adapter.name}-flops{self.settings.flops * 100:g}")
        path = Path(path).expanduser()
        with staged(path, last=MANIFEST) as folder:
            write_checkpoint(
                folder, self.original, self.model, adapter.source, adapter.preprocessing, self.kept
            )
            write_json(folder / "settings.json", asdict(self.settings))
            write_json(folder / "results.json", asdict(self.summary))
            log = "".join(to_json(asdict(episode)) + "\n" for episode in self.episodes)
            (folder / "episodes.jsonl").write_text(log, encoding="utf-8")
        return path
