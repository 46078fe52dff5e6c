"""Folders of images, and the labels that their subfolders can be trusted to give."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from amc.data.batches import Batch
from amc.data.images import Preprocessing, read_image
from amc.data.samples import Samples
from amc.errors import AmcError

EXTENSIONS = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
HIDDEN = (".", "__MACOSX")
TEST_SPLITS = ("val", "valid", "validation", "test")
IMAGENET_CLASSES = 1000

CountClasses = Callable[[Batch], int | None]
"""How many classes the model tells apart, given a batch to try; None if it is no classifier."""


def from_folder(
    root: Path, preprocessing: Preprocessing, count_classes: CountClasses, test: bool = False
) -> Samples:
    """Every image under `root`, in sorted order. None is decoded until it is asked for."""
    notes = []
    if split := _split(root, test):
        root = root / split
        notes.append(f"The {'test ' if test else ''}images are those in {root}.")
    folders, paths = _list(root)
    loose = bool(paths)
    seen = {root.resolve()}
    members = [_walk(root / name, seen) for name in folders]
    paths += [path for images in members for path in images]
    if not paths:
        raise AmcError(f"no images ({', '.join(EXTENSIONS)}) in {root}")
    preprocessing.require()

    def samples(labels: np.ndarray | None) -> Samples:
        return preprocessing.samples(lambda i: read_image(paths[i]), len(paths), labels, notes)

    if not any(members):
        return samples(None)
    trial = samples(np.zeros(len(paths), np.int64))[:2]
    classes = "some lie outside them" if loose else _classes(folders, count_classes(trial.batch()))
    if isinstance(classes, str):
        notes.append(f"The folders in {root} do not label the images: {classes}.")
        return samples(None)
    return samples(np.repeat(classes, [len(images) for images in members]))


def _split(root: Path, test: bool) -> str | None:
    """The subfolder to use if `root` holds a whole data set. Else train/ may be a class."""
    folders = {name.lower(): name for name in _list(root)[0]}
    held_out = next((folders[name] for name in TEST_SPLITS if name in folders), None)
    if "train" not in folders:
        return held_out if folders.keys() <= set(TEST_SPLITS) else None
    if held_out is None and len(folders) > 1:
        return None
    return held_out if test and held_out else folders["train"]


def _list(folder: Path) -> tuple[list[str], list[str]]:
    """The names of a folder's subfolders and the paths of its images, sorted."""
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(HIDDEN)]
        folders = [entry.name for entry in entries if entry.is_dir()]
        files = [entry.path for entry in entries if not entry.is_dir()]
    except OSError as error:
        raise AmcError(f"cannot list {error.filename}: {error.strerror}") from error
    return sorted(folders), sorted(path for path in files if path.lower().endswith(EXTENSIONS))


def _walk(folder: Path, seen: set[Path]) -> list[str]:
    """The images under a folder. Links are followed, but never to the same folder twice."""
    if (real := folder.resolve()) in seen:
        return []
    seen.add(real)
    folders, paths = _list(folder)
    return paths + [path for name in folders for path in _walk(folder / name, seen)]


def _classes(folders: list[str], outputs: int | None) -> list[int] | str:
    """The class index of each folder, or the reason why that cannot be known."""
    if outputs is None:
        return "the model is not a classifier"
    if outputs == IMAGENET_CLASSES:
        from timm.data import ImageNetInfo

        index = {name: i for i, name in enumerate(ImageNetInfo().label_names())}
        if stranger := next((name for name in folders if name not in index), None):
            return f"the model has ImageNet's 1,000 outputs, and {stranger} is none of their ids"
        return [index[name] for name in folders]
    if len(folders) != outputs:
        return f"there are {len(folders)} of them, and the model has {outputs} classes"
    if all(name.isdecimal() for name in folders) and folders != sorted(folders, key=int):
        return "their numbers sort differently as text; pad them with zeros to mean numeric order"
    return list(range(outputs))
