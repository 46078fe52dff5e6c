"""What `amc.prune`, `amc.finetune` and `amc.compress` return."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from torch import nn

from amc.compression.packed import SUFFIX
from amc.envs.adapters import Adapter
from amc.errors import AmcError
from amc.report.summary import Episode, Summary
from amc.settings import CompressSettings, Settings, Tuning
from amc.storage.checkpoint import to_json, write_checkpoint, write_json
from amc.storage.files import DEFAULT_PARENT, check_writable, create_file, free_path, staged

REPORT = "report.html"


@dataclass(frozen=True, eq=False)
class PrunedModel:
    """A pruned model, with all that its checkpoint needs."""

    model: nn.Module = field(repr=False)
    """The original's class, with smaller tensors."""
    original: nn.Module = field(repr=False)
    adapter: Adapter = field(repr=False)
    kept: dict[str, list[int]] = field(repr=False)
    """The original's indices of the channels that remain, by group."""
    resolution: list[int] | None
    """The height and width of the model's images; None if they are the original's."""
    original_resolution: Sequence[int] | None = field(repr=False)
    original_sha256: str | None = field(default=None, repr=False, kw_only=True)
    """For a run that was pruned again, whose first original's weights need not be at hand."""

    def write(self, folder: Path) -> None:
        preprocessing, resolution = self.adapter.preprocessing, None
        if self.resolution:
            resolution = {"original": self.original_resolution, "pruned": self.resolution}
            if preprocessing:
                preprocessing["input_size"] = [preprocessing["input_size"][0], *self.resolution]
        described = self.adapter.source, preprocessing, self.kept, resolution
        write_checkpoint(folder, self.original, self.model, *described, self.original_sha256)


@dataclass(frozen=True, eq=False)
class Result(PrunedModel):
    """A pruned model, and how it came about."""

    settings: Settings | Tuning
    summary: Summary
    episodes: list[Episode] = field(repr=False)
    label: str
    """The budget in a word, such as flops50."""

    def save(self, path: str | Path | None = None, command: str | None = None) -> Path:
        """Write a run folder that `amc.load` opens, and return its path.

        `path` must be new or empty. By default it is `checkpoints/<model>-<label>`, with a number
        added if that is taken. `command` is shown in the report as what repeats the run.
        """
        if path is None:
            path = free_path(DEFAULT_PARENT / f"{self.adapter.name}-{self.label}")
        path = Path(path).expanduser()
        with staged(path) as folder:
            self.write(folder)
            write_json(folder / "settings.json", asdict(self.settings))
            write_json(folder / "results.json", asdict(self.summary))
            log = "".join(to_json(asdict(episode)) + "\n" for episode in self.episodes)
            (folder / "episodes.jsonl").write_text(log, encoding="utf-8")
            if page := self._report(command or self._call()):
                (folder / REPORT).write_text(page, encoding="utf-8", errors="replace")
        return path

    def _report(self, command: str) -> str | None:
        try:
            from amc.report.page import render  # matplotlib takes a second to import

            return render(self.adapter.name, self.summary, self.episodes, command)
        except Exception as error:  # no fault in drawing is worth the model
            warnings.warn(f"the run is saved without its report: {error!r}", stacklevel=3)
            return None

    def _call(self) -> str:
        settings = self.settings
        given = {f.name: (getattr(settings, f.name), f.default) for f in fields(settings)}
        options = [f"{name}={value!r}" for name, (value, usual) in given.items() if value != usual]
        start = "amc.prune(model" if isinstance(settings, Settings) else "amc.finetune(run"
        return f"{', '.join([start, 'data', *options])})"


@dataclass(frozen=True, eq=False)
class Compressed:
    """A packed model, and its figures on samples that it was not calibrated or trained on."""

    model: nn.Module = field(repr=False)
    """An ordinary dense module, with exactly the weights that the file holds."""
    content: bytes = field(repr=False)
    """The file."""
    name: str
    settings: CompressSettings
    original_bytes: int
    """Four for each parameter of the model before any pruning."""
    summary: Summary
    """Its models are "original", the one that was given, and "compressed". Its widths are the
    nonzero weights, and all the weights, of each convolution and linear layer."""

    @property
    def size(self) -> int:
        """The file's size in bytes."""
        return len(self.content)

    def save(self, path: str | Path | None = None) -> Path:
        """Write the file that `amc.load` opens, and return its path.

        `path` must be new. By default it is `checkpoints/<model>-<target>.amcz`, with a number
        added if that is taken.
        """
        if path is None:
            path = free_path(DEFAULT_PARENT / f"{self.name}-{self.settings.label}", SUFFIX)
        check_new_file(path := Path(path).expanduser())
        create_file(path, self.content)
        return path


def check_new_file(path: Path) -> None:
    if os.path.lexists(path):
        raise AmcError(f"{path} already exists and is never overwritten: name a new {SUFFIX} file")
    if path.suffix != SUFFIX:
        raise AmcError(f"the name of a packed file ends in {SUFFIX}, unlike {path}")
    check_writable(path)
