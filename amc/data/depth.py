"""Images with 16 bits a sample, of which a camera or scanner may use only 10, 12 or 14."""

import re
import sys

import numpy as np
from PIL import ExifTags, Image, ImageFile

FULL_DEPTH = 16
DEPTHS = (8, 10, 12, 14, FULL_DEPTH)
_ORIENTATION = ExifTags.Base.Orientation
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is opened, and not yet decoded, has 16 bits a sample."""
    tiles = getattr(image, "tile", [])
    colour = bool(tiles) and all(_DEEP_COLOUR.fullmatch(_raw_mode(tile[3])) for tile in tiles)
    return colour or image.mode.startswith("I;16")


def needed_depth(image: Image.Image) -> int:
    """The fewest of `DEPTHS` that hold a deep image's brightest pixel."""
    samples = _samples(image)
    peak = int((samples[..., :3] if samples.ndim == 3 else samples).max())
    return next(depth for depth in DEPTHS if peak < 2**depth)


def to_8_bits(image: Image.Image, depth: int) -> Image.Image:
    """A deep image whose samples use `depth` bits. Pillow's own conversion would clip at 255."""
    if depth == FULL_DEPTH and not image.mode.startswith("I;16"):
        return image
    scaled = Image.fromarray(np.minimum(_samples(image) >> (depth - 8), 255).astype(np.uint8))
    scaled.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    return scaled


def _samples(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):
        return np.asarray(image)
    # Of colour, Pillow keeps only the high bytes. Told the other byte order, it keeps the low ones.
    assert isinstance(image, ImageFile.ImageFile)
    with Image.open(image.filename) as low:
        low.tile = [ImageFile._Tile(*tile[:3], _swapped(tile[3])) for tile in low.tile]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)


def _raw_mode(args: object) -> str:
    return str(args[0] if isinstance(args, tuple) and args else args)


def _swapped(args: object) -> tuple[object, ...]:
    mode = _DEEP_COLOUR.sub(lambda match: match[1] + _OTHER_ORDER[match[2]], _raw_mode(args))
    return (mode, *(args[1:] if isinstance(args, tuple) else ()))
