"""Folders of images, and the labels that their subfolders or a table can be trusted to give."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from amc.data import files
from amc.data.batches import Batch
from amc.data.classes import composed, number_classes
from amc.data.files import EXTENSIONS, FULL_DEPTH, SPLITS, TEST_SPLITS
from amc.data.images import Preprocessing
from amc.data.labels import find_labels
from amc.data.samples import Samples
from amc.errors import AmcError

HIDDEN = (".", "__MACOSX", "@eaDir")
ANNOTATIONS = ("masks", "labels", "annotations")

CountClasses = Callable[[Batch], int | None]
"""How many classes the model tells apart, given a batch to try; None if it is no classifier."""


def from_folder(
    root: Path,
    preprocessing: Preprocessing,
    count_classes: CountClasses,
    classify: Callable[[Samples], list[int]],
    test: bool = False,
) -> Samples:
    """Every image under `root` that can be read, in sorted order. None is kept until asked for."""
    notes = []
    folders, loose = _list(root)
    if split := _split(folders, test):
        root = root / split
        folders, loose = _list(root)
        notes.append(f"The {'test ' if test else ''}images are those in {root}.")
    if name := _annotated(folders):
        note = f"Only {root / name} is read, and not the masks or labels beside it."
        alone = from_folder(root / name, preprocessing, count_classes, classify, test)
        alone.notes[:0] = [*notes, note]
        named = count_classes(alone[:2].batch()) in (len(folders), len(_training_folders(root)))
        if not named or not all(walk(root / each, set()) for each in folders):
            return alone  # or else these are the names of the model's classes
    seen = {root.resolve()}
    groups = [loose, *(walk(root / name, seen) for name in folders)]
    if not any(groups):
        raise AmcError(f"no images ({', '.join(EXTENSIONS)}) in {root}")
    preprocessing.require()
    how = preprocessing.mode, preprocessing.input_size
    bad, skipped = files.find_bad([path for group in groups for path in group], *how)
    notes += skipped
    loose, *members = groups = [[path for path in group if path not in bad] for group in groups]
    paths = [path for group in groups for path in group]
    if (depth := _depth(root, paths)) < FULL_DEPTH:
        notes.append(f"The 16-bit images in {root} use {depth} bits: {2**depth - 1:,} is white.")

    def samples(labels: np.ndarray | None) -> Samples:
        return preprocessing.samples(
            lambda i: files.read_image(paths[i], *how, depth), len(paths), labels, notes
        )

    trial = samples(np.zeros(len(paths), np.int64))
    outputs = cache(lambda: count_classes(trial[:2].batch()))

    def answers(rows: np.ndarray) -> list[int]:
        return classify(trial[rows])

    by_folder: np.ndarray | str | None = "some lie outside them" if any(members) else None
    if not loose:
        ids = np.repeat(range(len(folders)), [len(images) for images in members])
        by_folder = number_classes(folders, ids, _training_folders(root), outputs(), answers)
    try:
        if table := find_labels(root, paths):
            targets = table.targets(outputs(), answers)
            if not isinstance(by_folder, np.ndarray):
                notes.append(f"The images are labelled by {table}.")
                return samples(targets)
            if not np.array_equal(targets, by_folder):
                raise AmcError(f"the class folders label the images, and differ from {table}")
    except AmcError as error:  # A run needs no labels.
        notes.append(f"A table of labels is not used: {error}.")
    if isinstance(by_folder, str):
        notes.append(f"The folders in {root} do not label the images: {by_folder}.")
        return samples(None)
    return samples(by_folder)


def _depth(root: Path, paths: list[str]) -> int:
    """The bits that 16-bit images use, in these and in the data set's other splits."""
    if (depth := files.bit_depth(paths) or FULL_DEPTH) == FULL_DEPTH:
        return depth
    root = Path(os.path.abspath(root))  # noqa: PTH100 - a link keeps its own name
    for split in (folder for folder in (root, *root.parents[:1]) if folder.name.lower() in SPLITS):
        for name in _list(split.parent)[0]:
            other = split.with_name(name) / root.relative_to(split)
            if name.lower() in SPLITS and other != root and other.is_dir():
                depth = max(depth, files.bit_depth(walk(other, set())) or depth)
    return depth


def _split(names: list[str], test: bool) -> str | None:
    """The subfolder to use, if these are a data set's splits. Otherwise train/ may be a class."""
    folders = {name.lower(): name for name in names}
    held_out = next((folders[name] for name in TEST_SPLITS if name in folders), None)
    if "train" not in folders:
        return held_out if folders.keys() <= set(TEST_SPLITS) else None
    if held_out is None and len(folders) > 1:
        return None
    return held_out if test and held_out else folders["train"]


def _annotated(names: list[str]) -> str | None:
    """The images/ that lies beside a folder of masks or other annotations."""
    folders = {name.lower(): name for name in names}
    return folders.get("images") if folders.keys() & ANNOTATIONS else None


def _training_folders(root: Path) -> list[str]:
    """The class folders of the train/ beside a val/, since val/ may lack some classes."""
    root = Path(os.path.abspath(root))  # noqa: PTH100 - a link keeps its own name
    if root.name.lower() not in TEST_SPLITS:
        return []
    beside = (root.with_name(name) for name in ("train", "Train", "TRAIN"))
    return next((_list(folder)[0] for folder in beside if folder.is_dir()), [])


def _list(folder: Path) -> tuple[list[str], list[str]]:
    """The names of a folder's subfolders and the paths of its images, sorted."""
    folders, paths = [], []
    try:
        with os.scandir(folder) as scan:
            for entry in scan:
                if entry.name.startswith(HIDDEN):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.name.lower().endswith(EXTENSIONS):
                    paths.append(entry.path)
    except OSError as error:
        raise AmcError(f"cannot list {error.filename}: {error.strerror}") from error
    return sorted(folders, key=composed), sorted(paths, key=composed)


def walk(folder: Path, seen: set[Path]) -> list[str]:
    """The images under a folder. Links are followed, but never to the same folder twice."""
    if (real := folder.resolve()) in seen:
        return []
    seen.add(real)
    folders, paths = _list(folder)
    return paths + [path for name in folders for path in walk(folder / name, seen)]
