"""Image files: their pixels as a viewer shows them, and which of them cannot be read."""

import math
import os
import random
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base

from amc.data.skipping import BadImage, refuse_mostly_bad, skipped_note

EXTENSIONS = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
TEST_SPLITS = ("val", "valid", "validation", "test")
SPLITS = ("train", *TEST_SPLITS)
MAX_PIXELS = 178_956_970
"""This is Pillow's default limit, which other libraries like to lift."""
CHECKED_FILES, CHECKED_PIXELS = 5000, 500_000_000
"""A few seconds suffice to open this many files, and to decode this many pixels."""
SPOT_CHECKS = 100
FULL_DEPTH = 16
DEPTHS = (8, 10, 12, 14, FULL_DEPTH)
"""The bits that a camera or scanner may use of a 16-bit sample."""
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

InputSize = Sequence[int] | None


def read_image(path: str, mode: str, input_size: InputSize, depth: int = FULL_DEPTH) -> Image.Image:
    """An image file, upright and in that mode. `depth` is the bits that 16-bit images use."""
    with _opened(path, input_size) as image:
        return _decoded(image, mode, depth)


def flattened(image: Image.Image, mode: str) -> Image.Image:
    """Convert to `mode` over white, since the colour under a transparent pixel is arbitrary."""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def find_bad(paths: Sequence[str], mode: str, input_size: InputSize) -> tuple[set[str], list[str]]:
    """The bad files that can be found within seconds, and a note of them. Most must be good."""
    tried, faults, pixels = _spot_checked(paths), {}, 0
    for path in sorted(tried, key=_bytes):  # a file that was cut short is among the smallest
        try:
            with _opened(path, input_size) as image:
                if (pixels := pixels + image.width * image.height) <= CHECKED_PIXELS:
                    image.draft(None, (1, 1))  # a JPEG is read to its end, but at 1/8 of its size
                    _decoded(image, mode, FULL_DEPTH)
        except BadImage as bad:
            faults[path] = str(bad)
    named = sorted(faults.values())
    refuse_mostly_bad(named, len(tried))
    return set(faults), [skipped_note(named, len(named), len(paths))] if named else []


def bit_depth(paths: Sequence[str]) -> int | None:
    """The bits that the 16-bit images among these use, as far as seconds suffice to tell."""
    tried = _spot_checked([p for p in paths if p.lower().endswith((".png", ".tif", ".tiff"))])
    depth, pixels = 0, 0
    # The order is scattered, so that the pixels that there is time for come from every class.
    for path in random.Random(0).sample(tried, len(tried)):
        with suppress(BadImage), _opened(path, None) as image:  # `find_bad` names those
            if _is_deep(image):
                depth, pixels = max(depth, _needed_depth(image)), pixels + math.prod(image.size)
        if depth == FULL_DEPTH or pixels > CHECKED_PIXELS:
            break
    return depth or None


def oversize(width: int, height: int, input_size: InputSize) -> str | None:
    """How an image of this size is too large to prepare, if it is."""
    limit = f"over the limit of {MAX_PIXELS:,} pixels"
    if width * height > MAX_PIXELS:
        return f"{width}×{height} is {limit}"
    if input_size and (max(input_size[1:]) / min(width, height)) ** 2 * width * height > MAX_PIXELS:
        return f"{width}×{height} is so thin that resizing would take it {limit}"
    return None


def _spot_checked(paths: Sequence[str]) -> Sequence[str]:
    if len(paths) <= CHECKED_FILES:
        return paths
    spread = paths[:: max(len(paths) // SPOT_CHECKS, 1)]
    # The first are traced, and stand in for others.
    return list(dict.fromkeys([*paths[: SPOT_CHECKS // 10], *spread]))


@contextmanager
def _opened(path: str, input_size: InputSize) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata and of large images, without a file's name.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if fault := oversize(*image.size, input_size):
                raise ValueError(fault)
            if image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no known range")
            yield image
    except Exception as error:  # Pillow's readers raise nearly any type for a damaged file.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = "not an image" if isinstance(error, UnidentifiedImageError) else cause
        printable = path.encode(errors="backslashreplace").decode()
        raise BadImage(f"{printable} ({cause})") from error


def _decoded(image: Image.Image, mode: str, depth: int) -> Image.Image:
    if _is_deep(image):
        image = _to_8_bits(image, depth)
    ImageOps.exif_transpose(image, in_place=True)
    return flattened(image, mode)


def _bytes(path: str) -> int:
    try:
        return os.path.getsize(path)  # noqa: PTH202
    except OSError:  # opening it will say why
        return 0


def _is_deep(image: Image.Image) -> bool:
    """Whether an image that is opened, and not yet decoded, has 16 bits a sample."""
    tiles = getattr(image, "tile", [])
    colour = bool(tiles) and all(_DEEP_COLOUR.fullmatch(_raw_mode(tile[3])) for tile in tiles)
    return colour or image.mode.startswith("I;16")


def _needed_depth(image: Image.Image) -> int:
    """The fewest of `DEPTHS` that hold a deep image's brightest pixel."""
    samples = _samples(image)
    peak = int((samples[..., :3] if samples.ndim == 3 else samples).max())
    return next(depth for depth in DEPTHS if peak < 2**depth)


def _to_8_bits(image: Image.Image, depth: int) -> Image.Image:
    """Scale samples of `depth` bits down to 8. Pillow's own conversion would clip at 255."""
    if depth == FULL_DEPTH and not image.mode.startswith("I;16"):
        return image
    scaled = Image.fromarray(np.minimum(_samples(image) >> (depth - 8), 255).astype(np.uint8))
    scaled.getexif()[Base.Orientation] = image.getexif().get(Base.Orientation, 1)
    return scaled


def _samples(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):
        return np.asarray(image)
    # Pillow keeps only a colour's high bytes. Told the other byte order, it keeps the low ones.
    assert isinstance(image, ImageFile.ImageFile)
    with Image.open(image.filename) as low:
        low.tile = [ImageFile._Tile(*tile[:3], _swapped(tile[3])) for tile in low.tile]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)


def _raw_mode(args: object) -> str:
    return str(args[0] if isinstance(args, tuple) and args else args)


def _swapped(args: object) -> tuple[object, ...]:
    mode = _DEEP_COLOUR.sub(lambda match: match[1] + _OTHER_ORDER[match[2]], _raw_mode(args))
    return (mode, *(args[1:] if isinstance(args, tuple) else ()))
