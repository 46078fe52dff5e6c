"""From images and raw pixels to a model's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from amc.data.batches import Batch
from amc.data.datasets import lazy
from amc.data.samples import Samples
from amc.errors import AmcError


class NoPreprocessing(AmcError):
    """There are raw images, and it is not known how to prepare them."""


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop and normalise, in timm's terms; or else the user's own `transform`."""

    input_size: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    transform: Callable[[Image.Image], Any] | None = None

    @property
    def mode(self) -> str:
        """Pillow's name for the model's channels."""
        return "L" if self.input_size and self.input_size[0] == 1 else "RGB"

    def require(self) -> None:
        """Refuse to go on with raw images unless it is known how to prepare them."""
        needed = {"--input-size": self.input_size, "--mean": self.mean, "--std": self.std}
        missing = [flag for flag, value in needed.items() if value is None]
        if missing and self.transform is None:
            raise NoPreprocessing(
                f"images need the model's preprocessing: give {', '.join(missing)}, "
                "or a transform in an adapter"
            )
        if self.input_size and self.input_size[0] not in (1, 3) and self.transform is None:
            raise AmcError(f"images have 1 or 3 channels, not {self.input_size[0]}: pass tensors")

    def normalise(self, pixels: Tensor) -> Tensor:
        """Turn uint8 pixels of shape (..., C, H, W) into the model's float inputs."""
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return pixels.float().div_(255).sub_(mean).div_(std)

    def samples(
        self,
        image: Callable[[int], Image.Image],
        count: int,
        targets: Any = None,
        notes: Sequence[str] = (),
    ) -> Samples:
        """Lazy samples of `image(i)`, which is in `mode`, paired with any `targets[i]`."""
        prepare = self.transform or self._resize

        def load(index: int) -> tuple[Any, int]:
            return prepare(image(index)), index

        def collate(items: list[tuple[Any, int]]) -> Batch:
            inputs, indices = default_collate(items)
            if self.transform is None:
                inputs = self.normalise(inputs)
            return inputs if targets is None else (inputs, targets[indices.numpy()])

        return lazy(load, range(count), collate, notes)

    @cached_property
    def _resize(self) -> Callable[[Image.Image], Tensor]:
        """The resize and crop. Its result is uint8, which takes a quarter of the cache's room."""
        from timm.data.transforms_factory import transforms_imagenet_eval

        assert self.input_size is not None and self.mean is not None
        _, height, width = self.input_size
        return transforms_imagenet_eval(
            (height, width),
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            interpolation=self.interpolation,
            mean=tuple(self.mean),
            normalize=False,
        )
