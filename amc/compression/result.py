"""What `amc.compress` returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from amc.errors import AmcError
from amc.report.summary import Summary
from amc.settings import CompressSettings
from amc.storage.files import DEFAULT_PARENT, check_writable, create_file, free_path

SUFFIX = ".amcz"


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
