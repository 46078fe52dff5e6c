"""Apply and check `--input-size`, `--mean` and `--std`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from amc.envs.adapters.base import Adapter
from amc.errors import AmcError

Size = int | Sequence[int] | None
Statistic = float | Sequence[float] | None

MAX_INPUT_VALUES = 2**24
_CROPPING = ("crop_pct", "crop_mode", "interpolation")
_CROP_MODES = ("center", "squash", "border")


def set_preprocessing(adapter: Adapter, input_size: Size, mean: Statistic, std: Statistic) -> None:
    """Override the adapter's preprocessing with what is given, and bring it all to full form."""
    if adapter.transform is not None and (mean is not None or std is not None):
        raise AmcError("--mean and --std have no effect on an adapter that has its own transform")
    size = _size(adapter.input_size, 3)
    adapter.input_size = size = _size(input_size, size[0] if size else 3) or size
    adapter.mean = _statistic("mean", adapter.mean if mean is None else mean, size)
    adapter.std = _statistic("std", adapter.std if std is None else std, size)
    if adapter.std and min(adapter.std) <= 0:
        raise AmcError(f"std must be above 0, not {adapter.std}")
    if adapter.mean and max(adapter.mean) > 1:
        raise AmcError(f"mean and std are for pixels from 0 to 1: divide {adapter.mean} by 255")


def restore_cropping(adapter: Adapter, saved: Mapping[str, Any]) -> None:
    """Resize and crop as a checkpoint records, whatever the model's default has become."""
    pct, mode, interpolation = (saved.get(key, getattr(adapter, key)) for key in _CROPPING)
    valid = isinstance(pct, int | float) and 0.1 <= pct <= 10 and mode in _CROP_MODES
    if not valid or interpolation not in [each.name.lower() for each in Image.Resampling]:
        raise AmcError(
            f"the checkpoint's resize and crop are not valid: {pct!r}, {mode!r}, {interpolation!r}"
        )
    adapter.crop_pct, adapter.crop_mode, adapter.interpolation = pct, mode, interpolation


def _values(given: Any) -> list[Any]:
    return np.asarray(given, dtype=object).ravel().tolist()


def _size(given: Size, channels: int) -> tuple[int, ...] | None:
    if given is None:
        return None
    size = _values(given)
    if not 1 <= len(size) <= 3 or not all(isinstance(n, int | np.integer) and n > 0 for n in size):
        raise AmcError(f"the input size must be S, or H W, or C H W, all above 0, not {given}")
    if len(size) == 1:
        size *= 2
    full = tuple(map(int, [channels, *size][-3:]))
    if math.prod(full) > MAX_INPUT_VALUES:
        raise AmcError(
            f"an input of {'×'.join(map(str, full))} is over the limit of "
            f"{MAX_INPUT_VALUES:,} values, which 3×2048×2048 is within"
        )
    return full


def _statistic(
    name: str, given: Statistic, size: tuple[int, ...] | None
) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = _values(given)
    channels = size[0] if size else len(values)
    numbers = all(isinstance(v, int | float | np.number) and math.isfinite(v) for v in values)
    if not values or not numbers or len(values) not in (1, channels):
        raise AmcError(f"{name} must be one number or one for each of {channels} channels: {given}")
    return tuple(map(float, values * (channels // len(values))))
