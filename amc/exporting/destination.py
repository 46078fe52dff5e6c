"""Where exports go, and moving them there: over earlier exports, but over nothing else."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from torch import nn

from amc.errors import AmcError
from amc.exporting.formats import FORMATS
from amc.storage.changes import weights_hash
from amc.storage.files import MANIFEST, UNFINISHED, atomic, best_so_far, move_into, writing

MARK = "amc.preprocessing"
"""The metadata key that every export has."""
WEIGHTS_HASH = "amc.weights_sha256"
"""The metadata key that tells one model's exports from another's. Those of 0.4.0 lack it."""


def default_folder(source: Path, model: nn.Module) -> Path:
    """Where the exports of `model`, from a run or a packed file, replace no other model's."""
    source, own = source.expanduser(), weights_hash(model)
    if source.is_file():
        return next(folder for folder in _named_after(source) if _is_free_for(folder, own))
    # An unfinished run's exports must not pass for those of its final model.
    best = None if (source / MANIFEST).exists() else best_so_far(source)
    folder = source / f"{best.name}-export" if best else source
    for path, entries in _present(folder).items():
        if entries.get(WEIGHTS_HASH, own) != own:
            raise AmcError(f"{path} is the export of another model: move it, or give --out")
    return folder


@contextmanager
def replacing(folder: Path, files: list[str]) -> Iterator[Path]:
    """A temporary folder whose files move into `folder` if the block succeeds."""

    def commit(stage: Path) -> None:
        _refuse_others(folder, files)
        folder.mkdir(parents=True, exist_ok=True)
        move_into(stage, folder)

    _refuse_others(folder, files)
    with writing(folder, "export"), atomic(folder, commit) as stage:
        yield stage


def _named_after(file: Path) -> Iterator[Path]:
    """For mine.amcz: mine, mine-export, mine-export-2 and so on."""
    yield file.with_suffix("")
    for n in itertools.count(1):
        yield file.with_name(f"{file.stem}-export" + f"-{n}" * (n > 1))


def _is_free_for(folder: Path, weights_sha256: str) -> bool:
    """A run's folder is kept for the run's own exports, even before it has any."""
    with writing(folder, "export"):
        if not folder.is_dir():
            return not os.path.lexists(folder)
        if (folder / MANIFEST).exists() or (folder / UNFINISHED).exists():
            return False
    return all(each.get(WEIGHTS_HASH) == weights_sha256 for each in _present(folder).values())


def _refuse_others(folder: Path, files: list[str]) -> None:
    for path, entries in _present(folder).items():
        if path.name in files and MARK not in entries:
            raise AmcError(f"{path} is not an earlier export, so it stays: choose another folder")


def _present(folder: Path) -> dict[Path, dict[str, str]]:
    """The metadata of each file in `folder` that has the name of an export."""
    found = {}
    with writing(folder, "export"):
        for each in (resolve_name(place)() for place in FORMATS.values()):
            if os.path.lexists(path := folder / each.file):
                is_regular = path.is_file() and not path.is_symlink()
                found[path] = each.read_metadata(path) if is_regular else {}
    return found
