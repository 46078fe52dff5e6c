"""`torchvision:NAME` and `torchvision:NAME.WEIGHTS`: a classification or segmentation model."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchvision import models

from amc.data import Batch
from amc.envs.adapters.base import Build
from amc.envs.adapters.named import NamedAdapter, unknown_model
from amc.envs.adapters.weights import Weights
from amc.errors import AmcError


class TorchvisionAdapter(NamedAdapter):
    def __init__(self, name: str) -> None:
        self.name, _, tag = name.partition(".")
        if f"torchvision:{self.name}" not in self.names():
            if self.name in models.list_models():
                raise AmcError(f"torchvision:{name} is no classifier or segmenter: use an adapter")
            raise unknown_model(f"torchvision:{name}", self.names())
        choices = models.get_model_weights(self.name).__members__
        if (tag := tag.upper() or "DEFAULT") not in choices:
            tagged = [f"torchvision:{self.name}.{choice}" for choice in choices]
            raise unknown_model(f"torchvision:{name}", tagged)
        self._published = choices[tag]
        self.model = f"torchvision:{self.name}.{self._published.name}"
        # Weights that name no classes hold only a backbone, and no trained classifier.
        categories = self._published.meta["categories"]
        self.num_classes = len(categories or choices["DEFAULT"].meta["categories"])
        self.published = bool(categories)
        self._segments = self.name in models.list_models(models.segmentation)
        self.aux = self.name.startswith(("inception", "fcn", "deeplab"))
        """Whether the model has the auxiliary heads that torchvision makes optional."""

        preset = self._published.transforms()
        (resize,) = preset.resize_size
        (crop,) = getattr(preset, "crop_size", preset.resize_size)
        self.input_size, self.mean, self.std = (3, crop, crop), preset.mean, preset.std
        # Rounded down, so that floor(crop / crop_pct) cannot fall a pixel short of `resize`.
        self.crop_pct = math.floor(10_000 * crop / resize) / 10_000
        self.interpolation = preset.interpolation.value
        if self._segments:  # torchvision keeps the whole image, and a batch needs one size.
            self.crop_mode = "squash"

    @staticmethod
    def names() -> list[str]:
        names = models.list_models(models) + models.list_models(models.segmentation)
        return [f"torchvision:{name}" for name in names]

    def use(self, weights: Weights | None) -> None:
        if weights is not None:
            parts = {part for key in weights.tensors for part in key.split(".")}
            self.aux = bool(parts & {"aux1", "AuxLogits", "aux_classifier"})
        elif not self.published:
            raise AmcError(
                f"{self.model} has trained features but no trained classifier: "
                f"use torchvision:{self.name}, or give --weights that you fine-tuned from it"
            )
        super().use(weights)
        if self.aux:
            self.source = {**self.source, "aux": True}

    def restore(self, source: Mapping[str, Any]) -> None:
        super().restore(source)
        self.aux = bool(source.get("aux"))

    def create(self, num_classes: int, pretrained: bool) -> nn.Module:
        if pretrained:
            return models.get_model(self.name, weights=self._published)
        options: dict[str, Any] = {}
        if self._segments:
            options = {"weights_backbone": None, "aux_loss": self.aux}
        elif self.name in ("googlenet", "inception_v3"):
            # transform_input is part of the published weights' preprocessing.
            options = {"aux_logits": self.aux, "transform_input": True, "init_weights": False}
        elif self.name.startswith("vit") and self.input_size:
            options = {"image_size": self.input_size[1]}
        return models.get_model(self.name, num_classes=num_classes, **options)

    def _count_classes(self, build: Build, batch: Batch) -> int | None:
        return None if self._segments else super()._count_classes(build, batch)
