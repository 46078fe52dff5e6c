"""Move exported files into a folder, over earlier exports but over nothing else."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from amc.errors import AmcError

MARK = "amc.preprocessing"
"""The metadata key that every export has."""


@contextmanager
def replacing(folder: Path, files: list[str]) -> Iterator[Path]:
    """A temporary folder, from which `files` move into `folder` if the block succeeds."""
    try:
        _refuse_others(folder, files)
        home = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=".amc-", dir=home) as stage:
            yield Path(stage)
            _refuse_others(folder, files)
            folder.mkdir(parents=True, exist_ok=True)
            for file in files:
                Path(stage, file).replace(folder / file)
    except OSError as error:
        raise AmcError(f"cannot export to {folder}: {error.strerror}") from error


def _refuse_others(folder: Path, files: list[str]) -> None:
    for path in (folder / file for file in files):
        if os.path.lexists(path) and not _is_export(path):
            raise AmcError(f"{path} is not an earlier export, so it stays: choose another folder")


def _is_export(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        if path.suffix == ".onnx":
            properties = onnx.load(path, load_external_data=False).metadata_props
            return any(each.key == MARK for each in properties)
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{MARK}") for name in archive.namelist())
    except (DecodeError, zipfile.BadZipFile):
        return False
