"""Image files: their pixels as a viewer shows them, and which of them cannot be read."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from amc.data.skipping import BadImage, refuse_mostly_bad, skipped_note

MAX_PIXELS = 178_956_970
"""Pillow's own limit by default, which other libraries like to lift."""
CHECKED_FILES, CHECKED_PIXELS = 5000, 500_000_000
"""What a few seconds suffice to open, and to decode."""
SPOT_CHECKS = 100

InputSize = Sequence[int] | None


def read_image(path: str, mode: str, input_size: InputSize) -> Image.Image:
    """An image file, upright and in that mode."""
    with _opened(path, input_size) as image:
        return _decoded(image, mode)


def flattened(image: Image.Image, mode: str) -> Image.Image:
    """In that mode, on white: the colour under a transparent pixel is whatever its editor left."""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def find_bad(paths: Sequence[str], mode: str, input_size: InputSize) -> tuple[set[str], list[str]]:
    """The bad files that can be found within seconds, and a note of them. Most must be good."""
    tried = paths
    if len(paths) > CHECKED_FILES:  # the first are traced, and stand in for others
        spread = paths[:: max(len(paths) // SPOT_CHECKS, 1)]
        tried = list(dict.fromkeys([*paths[: SPOT_CHECKS // 10], *spread]))
    faults, pixels = {}, 0
    for path in sorted(tried, key=_bytes):  # a file that was cut short is among the smallest
        try:
            with _opened(path, input_size) as image:
                if (pixels := pixels + image.width * image.height) <= CHECKED_PIXELS:
                    image.draft(None, (1, 1))  # a JPEG is read to its end, but at 1/8 of its size
                    _decoded(image, mode)
        except BadImage as bad:
            faults[path] = str(bad)
    named = sorted(faults.values())
    refuse_mostly_bad(named, len(tried))
    return set(faults), [skipped_note(named, len(named), len(paths))] if named else []


@contextmanager
def _opened(path: str, input_size: InputSize) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata and of large images, without a file's name.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            _check_header(image, input_size)
            yield image
    except Exception as error:  # Pillow's readers raise nearly any type for a damaged file.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = "not an image" if isinstance(error, UnidentifiedImageError) else cause
        printable = path.encode(errors="backslashreplace").decode()
        raise BadImage(f"{printable} ({cause})") from error


def _check_header(image: Image.Image, input_size: InputSize) -> None:
    (width, height), limit = image.size, f"over the limit of {MAX_PIXELS:,} pixels"
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is {limit}")
    if input_size and (max(input_size[1:]) / min(image.size)) ** 2 * width * height > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is so thin that resizing would take it {limit}")
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no known range")


def _decoded(image: Image.Image, mode: str) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip these at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return flattened(image, mode)


def _bytes(path: str) -> int:
    try:
        return os.path.getsize(path)  # noqa: PTH202
    except OSError:  # opening it will say why
        return 0
