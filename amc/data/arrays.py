"""`.npz` files: an array of inputs and, optionally, one of targets."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from PIL import Image

from amc.data.batches import Batch
from amc.data.classes import number_labels
from amc.data.files import SPLITS, flattened, oversize
from amc.data.folders import CountClasses
from amc.data.images import Preprocessing
from amc.data.samples import Samples
from amc.errors import AmcError

INPUT_NAMES = ("x", "image", "img", "input", "data", "feature", "arr_0")
TARGET_NAMES = ("y", "label", "target", "arr_1")
_SPLIT = re.compile(rf"^({'|'.join(SPLITS)})_|_({'|'.join(SPLITS)})$")
_UNREADABLE = (OSError, ValueError, EOFError, BadZipFile, zlib.error)


def from_npz(path: Path, preprocessing: Preprocessing, count_classes: CountClasses) -> Samples:
    """Read samples. uint8 inputs are raw images, and floats go to the model as they are."""
    x, y, notes = _read(path)
    wrap = _pixels if x.dtype == np.uint8 else _inputs
    if y is not None and y.ndim == 1 and y.dtype.kind != "f":
        trial = wrap(path, x, np.zeros(len(x), np.int64), preprocessing)
        numbered = _classes(y, count_classes(trial[:2].batch()))
        y = None if isinstance(numbered, str) else numbered
        notes += [f"The labels in {path} are ignored: {numbered}."] if y is None else []
    samples = wrap(path, x, y, preprocessing)
    samples.notes += notes
    return samples


def _classes(y: np.ndarray, classes: int | None) -> np.ndarray | str:
    """The class indices, or why there are none."""
    if y.dtype.kind == "U":  # No model is at hand to settle an order that is in doubt.
        return number_labels(y.tolist(), [], classes, lambda rows: [-1] * len(rows))
    if classes is not None and not 0 <= y.min() <= y.max() < classes:
        return f"they run from {y.min()} to {y.max()}, and the model has {classes} classes"
    return y


def _read(path: Path) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
    """The inputs, any targets, and a note if other arrays may be targets."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            name, x = _find_inputs(path, archive)
            others = [other for other in archive.files if other != name]
            try:
                return x, _find_targets(path, archive, name, others, len(x)), []
            except AmcError as error:
                if "y" in others:
                    raise
                return x, None, [f"The data is taken as unlabelled: {error}."]
    except AmcError:
        raise
    except _UNREADABLE as error:
        raise AmcError(f"cannot read {path} as an .npz file: {error}") from error


def _named(names: list[str], usual: tuple[str, ...]) -> list[str]:
    """The first usual name, or else any of them in another case, in the plural or with a split."""
    if usual[0] in names:
        return [usual[0]]
    return [name for name in names if _SPLIT.sub("", name.lower()).removesuffix("s") in usual]


def _split_of(name: str) -> str | None:
    found = _SPLIT.search(name.lower())
    return found and found[0].strip("_")


def _find_inputs(path: Path, archive: Mapping[str, np.ndarray]) -> tuple[str, np.ndarray]:
    names = _named(list(archive), INPUT_NAMES)
    if not names:
        raise AmcError(f"{path} has no array named x; it has {', '.join(archive) or 'none'}")
    if len(names) > 1:
        raise AmcError(
            f"the inputs in {path} may be {' or '.join(names)}: save one as x, and its labels as y"
        )
    x = np.asarray(archive[names[0]])
    if x.ndim < 2 or not x.size or not (x.dtype == np.uint8 or x.dtype.kind == "f"):
        raise AmcError(
            f"{names[0]} in {path} must be uint8 images or float inputs, "
            f"not {x.dtype} of shape {x.shape}"
        )
    return names[0], x


def _find_targets(
    path: Path, archive: Mapping[str, np.ndarray], inputs: str, others: list[str], count: int
) -> np.ndarray | None:
    if not others:
        return None
    names = [n for n in _named(others, TARGET_NAMES) if _split_of(n) in (None, _split_of(inputs))]
    if len(names) != 1:
        raise AmcError(f"if {' or '.join(names or others)} in {path} is the labels, save it as y")
    try:
        y = np.asarray(archive[names[0]])
        y = np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y
    except _UNREADABLE as error:
        raise AmcError(f"cannot read {names[0]} in {path}: {error}") from error
    if y.shape[:1] != (count,) or y.dtype.kind not in ("biufU" if y.size == count else "biuf"):
        raise AmcError(
            f"{names[0]} in {path} must be numbers or class names for {count} samples, "
            f"not {y.dtype} of shape {y.shape}"
        )
    if y.dtype.kind == "f":
        return y
    y = y.ravel() if y.size == count else y
    return y if y.dtype.kind == "U" else y.astype(np.int64)


def _pixels(
    path: Path, x: np.ndarray, y: np.ndarray | None, preprocessing: Preprocessing
) -> Samples:
    if x.ndim == 3:
        x = x[..., None]
    if x.ndim != 4 or x.shape[3] not in (1, 3, 4):
        raise AmcError(f"uint8 x in {path} must be (N, H, W) or (N, H, W, C), not {x.shape}")
    preprocessing.require()
    if fault := oversize(x.shape[2], x.shape[1], preprocessing.input_size):
        raise AmcError(f"the images in {path} cannot be used: {fault}")
    pixels = torch.from_numpy(x).permute(0, 3, 1, 2)
    as_is = preprocessing.transform is None and preprocessing.crop_pct == 1
    if not (as_is and pixels.shape[1:] == tuple(preprocessing.input_size or ())):
        images = x[..., 0] if x.shape[3] == 1 else x
        mode = preprocessing.mode
        return preprocessing.samples(
            lambda i: flattened(Image.fromarray(images[i]), mode), len(x), y
        )

    def fetch(rows: np.ndarray) -> Batch:
        inputs = preprocessing.normalise(pixels[torch.tensor(rows)].contiguous())
        return inputs if y is None else (inputs, y[rows])

    return Samples(fetch, range(len(x)))


def _inputs(
    path: Path, x: np.ndarray, y: np.ndarray | None, preprocessing: Preprocessing
) -> Samples:
    size, mean = preprocessing.input_size, preprocessing.mean
    advice = "save raw images as uint8, to have them preprocessed"
    if size is not None and x.shape[1:] != tuple(size):
        raise AmcError(
            f"float x in {path} is taken as preprocessed, so each sample must be {tuple(size)}, "
            f"not {x.shape[1:]}; {advice}"
        )
    if mean is not None and max(mean) > 0 and x.min() >= 0:
        raise AmcError(
            f"float x in {path} is taken as preprocessed, but it is never negative, so the "
            f"model's mean was not subtracted; {advice}"
        )
    note = f"The float inputs in {path} are taken as already preprocessed."
    return Samples.of(x if y is None else (x, y), [note])
