"""Where exports go, and moving them there: over earlier exports, but over nothing else."""

import itertools
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from torch import nn

from amc.errors import AmcError
from amc.storage.changes import weights_hash
from amc.storage.files import MANIFEST, UNFINISHED, best_so_far

FILES = {"onnx": "model.onnx", "pt2": "model.pt2"}
INT8_FILE = "model.int8.onnx"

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
    with _exporting_to(folder):
        for path in _present(folder):
            if _metadata(path).get(WEIGHTS_HASH, own) != own:
                raise AmcError(f"{path} is the export of another model: move it, or give --out")
    return folder


@contextmanager
def replacing(folder: Path, files: list[str]) -> Iterator[Path]:
    """A temporary folder, from which `files` move into `folder` if the block succeeds."""
    with _exporting_to(folder):
        _refuse_others(folder, files)
        home = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=".amc-", dir=home) as stage:
            yield Path(stage)
            _refuse_others(folder, files)
            folder.mkdir(parents=True, exist_ok=True)
            for file in files:
                Path(stage, file).replace(folder / file)


@contextmanager
def _exporting_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AmcError(f"cannot export to {folder}: {error.strerror}") from error


def _named_after(file: Path) -> Iterator[Path]:
    """For mine.amcz: mine, mine-export, mine-export-2 and so on."""
    yield file.with_suffix("")
    for n in itertools.count(1):
        yield file.with_name(f"{file.stem}-export" + f"-{n}" * (n > 1))


def _is_free_for(folder: Path, weights_sha256: str) -> bool:
    """A run's folder is kept for the run's own exports, even before it has any."""
    with _exporting_to(folder):
        if not folder.is_dir():
            return not os.path.lexists(folder)
        if (folder / MANIFEST).exists() or (folder / UNFINISHED).exists():
            return False
        found = (_metadata(path).get(WEIGHTS_HASH) for path in _present(folder))
        return all(each == weights_sha256 for each in found)


def _present(folder: Path) -> Iterator[Path]:
    return filter(os.path.lexists, (folder / file for file in (*FILES.values(), INT8_FILE)))


def _refuse_others(folder: Path, files: list[str]) -> None:
    for path in (folder / file for file in files):
        if os.path.lexists(path) and MARK not in _metadata(path):
            raise AmcError(f"{path} is not an earlier export, so it stays: choose another folder")


def _metadata(path: Path) -> dict[str, str]:
    """The entries of an export; none for any other file."""
    if path.is_symlink() or not path.is_file():
        return {}
    try:
        if path.suffix == ".onnx":
            properties = onnx.load(path, load_external_data=False).metadata_props
            return {each.key: each.value for each in properties}
        with zipfile.ZipFile(path) as archive:
            return {
                key: archive.read(name).decode(errors="replace")
                for name in archive.namelist()
                if (key := name.partition("/extra/")[2]) in (MARK, WEIGHTS_HASH)
            }
    except (DecodeError, zipfile.BadZipFile):
        return {}
