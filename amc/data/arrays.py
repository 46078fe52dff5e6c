"""`.npz` files: inputs in `x` and, optionally, targets in `y`."""

import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from PIL import Image

from amc.data.batches import Batch
from amc.data.files import flattened
from amc.data.folders import CountClasses
from amc.data.images import Preprocessing
from amc.data.samples import Samples
from amc.errors import AmcError


def from_npz(path: Path, preprocessing: Preprocessing, count_classes: CountClasses) -> Samples:
    """uint8 `x` is raw images, to be preprocessed; float `x` is the model's inputs as they are."""
    x, y = _read(path)
    wrap = _pixels if x.dtype == np.uint8 else _inputs
    samples = wrap(path, x, y, preprocessing)
    if y is None or y.ndim > 1 or y.dtype != np.int64:
        return samples
    classes = count_classes(samples[:2].batch())
    if classes is not None and not 0 <= y.min() <= y.max() < classes:
        samples = wrap(path, x, None, preprocessing)
        samples.notes.append(
            f"The labels in {path} are ignored: they run from {y.min()} to {y.max()}, "
            f"and the model has {classes} classes."
        )
    return samples


def _read(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names, x, y = archive.files, archive.get("x"), archive.get("y")
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise AmcError(f"cannot read {path} as an .npz file: {error}") from error
    if x is None:
        raise AmcError(f"{path} has no array named x; it has {', '.join(names) or 'none'}")
    if x.ndim < 2 or not x.size or not (x.dtype == np.uint8 or x.dtype.kind == "f"):
        raise AmcError(
            f"x in {path} must be uint8 images or float inputs, not {x.dtype} of shape {x.shape}"
        )
    if y is None:
        return x, None
    if y.shape[:1] != x.shape[:1] or y.dtype.kind not in "biuf":
        raise AmcError(
            f"y in {path} must be numbers for {len(x)} samples, not {y.dtype} of shape {y.shape}"
        )
    if y.dtype.kind != "f":
        y = (y.ravel() if y.size == len(y) else y).astype(np.int64)
    return x, y


def _pixels(
    path: Path, x: np.ndarray, y: np.ndarray | None, preprocessing: Preprocessing
) -> Samples:
    if x.ndim == 3:
        x = x[..., None]
    if x.ndim != 4 or x.shape[3] not in (1, 3, 4):
        raise AmcError(f"uint8 x in {path} must be (N, H, W) or (N, H, W, C), not {x.shape}")
    preprocessing.require()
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
