"""Models by name: timm's, torchvision's and the built-in ones."""

import difflib
import math
import os
import textwrap
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from amc.data import Batch
from amc.data.seeding import seeded
from amc.envs.adapters.base import Adapter, Build
from amc.envs.adapters.builtin import BUILTINS
from amc.envs.adapters.options import Size, Statistic, restore_cropping, set_preprocessing
from amc.envs.adapters.weights import Weights
from amc.errors import AmcError, first_line

SHORT_NAMES = {"mobilenetv2": "timm:mobilenetv2_100.ra_in1k", "resnet18": "timm:resnet18.a1_in1k"}


class NamedAdapter(Adapter):
    """A model from a registry, which brings its own preprocessing."""

    model: str
    """The full name, which gives the same weights whatever the library's default becomes."""
    num_classes: int
    published: bool
    """Whether there are weights to download."""
    aux = False
    """Whether the model has the auxiliary heads that torchvision makes optional."""
    pretrained = False
    weights: Weights | None = None

    @abstractmethod
    def _create(self, num_classes: int, pretrained: bool) -> nn.Module: ...

    def build(self) -> nn.Module:
        with seeded(0):
            model = self._download() if self.pretrained else self._create(self.num_classes, False)
        if self.weights is not None:
            self.weights.load_into(model)
        return model.eval()

    def is_logits(self, outputs: Any) -> bool:
        return self.num_classes > 0 and super().is_logits(outputs)  # 0 is timm's "no classifier"

    def use(self, weights: Weights | None) -> None:
        """Take the user's weights, with as many classes as they have, or else the published."""
        if weights is not None:
            self.weights, self.pretrained = weights, False
            self._fit_head(weights)
        elif not self.published:
            raise AmcError(f"{self.model} has no weights to download: give --weights")
        else:
            self.pretrained = True
        self.source = {
            "model": self.model,
            "num_classes": self.num_classes,
            "pretrained": self.pretrained,
        } | ({"aux": True} if self.aux else {})

    def _fit_head(self, weights: Weights) -> None:
        marker = 7  # The classifier is the last weight that takes this many rows when asked to.
        with seeded(0):
            state = self._create(marker, False).state_dict()
        heads = [key for key, value in state.items() if value.ndim > 1 and len(value) == marker]
        head = weights.named_as(state).get(heads[-1]) if heads else None
        if head is not None and head.ndim > 1:
            self.num_classes = len(head)

    def _download(self) -> nn.Module:
        try:
            return self._create(self.num_classes, True)
        except Exception as error:  # The hub's client and urllib share no base class.
            cause = textwrap.shorten(first_line(error), 120)
            raise AmcError(
                f"cannot download the weights of {self.model}; check the connection, "
                f"or give --weights ({cause})"
            ) from error

    def _count_classes(self, build: Build, batch: Batch) -> int | None:
        return self.num_classes if self.num_classes > 1 else None


class BuiltinAdapter(NamedAdapter):
    def __init__(self, name: str) -> None:
        self.model = self.name = name
        self.num_classes, self.published = 10, False
        vars(self).update(BUILTINS[name][1])

    def _create(self, num_classes: int, pretrained: bool) -> nn.Module:
        return BUILTINS[self.name][0](num_classes=num_classes)


class TimmAdapter(NamedAdapter):
    def __init__(self, name: str) -> None:
        import timm

        self.name, _, tag = name.partition(".")
        # Only the registry is consulted: create_model would also follow hub and local paths.
        if not timm.is_model(self.name):
            raise _unknown(f"timm:{name}", _timm_names())
        try:
            config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:
            tagged = timm.list_pretrained(f"{self.name}.*")
            raise _unknown(f"timm:{name}", [f"timm:{n}" for n in tagged or [self.name]]) from None
        tag = tag or config.tag or ""
        self.model = f"timm:{self.name}.{tag}".rstrip(".")
        self.num_classes, self.published = config.num_classes, bool(config.has_weights)
        self._fixed_size = config.input_size[1:] if config.fixed_input_size else None
        vars(self).update(timm.data.resolve_data_config(pretrained_cfg=config.to_dict()))

    def _create(self, num_classes: int, pretrained: bool) -> nn.Module:
        import timm

        assert self.input_size is not None
        channels, *size = self.input_size
        options: dict[str, Any] = {"num_classes": num_classes, "in_chans": channels}
        if self._fixed_size and tuple(size) != tuple(self._fixed_size):
            options["img_size"] = size[0] if size[0] == size[1] else tuple(size)
        return timm.create_model(self.model.removeprefix("timm:"), pretrained, **options)


class TorchvisionAdapter(NamedAdapter):
    def __init__(self, name: str) -> None:
        from torchvision import models

        self.name, _, tag = name.partition(".")
        if f"torchvision:{self.name}" not in _torchvision_names():
            if self.name in models.list_models():
                raise AmcError(f"torchvision:{name} is no classifier or segmenter: use an adapter")
            raise _unknown(f"torchvision:{name}", _torchvision_names())
        choices = models.get_model_weights(self.name).__members__
        if (tag := tag.upper() or "DEFAULT") not in choices:
            raise _unknown(f"torchvision:{name}", [f"torchvision:{self.name}.{t}" for t in choices])
        self._published = choices[tag]
        self.model = f"torchvision:{self.name}.{self._published.name}"
        # Weights that name no classes hold only a backbone, and no trained classifier.
        categories = self._published.meta["categories"]
        self.num_classes = len(categories or choices["DEFAULT"].meta["categories"])
        self.published = bool(categories)
        self._segments = self.name in models.list_models(models.segmentation)
        self.aux = self.name.startswith(("inception", "fcn", "deeplab"))

        preset = self._published.transforms()
        (resize,) = preset.resize_size
        (crop,) = getattr(preset, "crop_size", preset.resize_size)
        self.input_size, self.mean, self.std = (3, crop, crop), preset.mean, preset.std
        # Rounded down, so that floor(crop / crop_pct) cannot fall a pixel short of `resize`.
        self.crop_pct = math.floor(10_000 * crop / resize) / 10_000
        self.interpolation = preset.interpolation.value
        if self._segments:  # torchvision keeps the whole image, and a batch needs one size.
            self.crop_mode = "squash"

    def use(self, weights: Weights | None) -> None:
        if weights is None and not self.published:
            raise AmcError(
                f"{self.model} has trained features but no trained classifier: "
                f"use torchvision:{self.name}, or give --weights that you fine-tuned from it"
            )
        super().use(weights)

    def _create(self, num_classes: int, pretrained: bool) -> nn.Module:
        from torchvision import models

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

    def _fit_head(self, weights: Weights) -> None:
        parts = {part for key in weights.tensors for part in key.split(".")}
        self.aux = bool(parts & {"aux1", "AuxLogits", "aux_classifier"})
        super()._fit_head(weights)

    def _count_classes(self, build: Build, batch: Batch) -> int | None:
        return None if self._segments else super()._count_classes(build, batch)


def by_name(
    name: str, weights: Weights | None, input_size: Size, mean: Statistic, std: Statistic
) -> NamedAdapter:
    """The adapter for a short name, `timm:NAME` or `torchvision:NAME`. Downloads nothing."""
    adapter = _look_up(name)
    own_size = adapter.input_size
    set_preprocessing(adapter, input_size, mean, std)
    assert own_size and adapter.input_size
    if own_size[0] != adapter.input_size[0] and not isinstance(adapter, TimmAdapter):
        raise AmcError(f"{name} takes {own_size[0]} channels, not {adapter.input_size[0]}")
    adapter.use(weights)
    if name in SHORT_NAMES:
        adapter.name = name
    return adapter


def rebuild(
    source: Mapping[str, Any],
    preprocessing: Mapping[str, Any] | None,
    pretrained: bool,
    weights: str | os.PathLike[str] | None = None,
) -> Adapter:
    """The adapter that a checkpoint names. A checkpoint is untrusted, so only registries are used.

    With `pretrained` it builds the original model, from `weights` if that is what was pruned.
    Without, it builds the architecture alone and downloads nothing.
    """
    name = source.get("model")
    if not isinstance(name, str) or not in_registry(name):
        raise AmcError(
            f"this run is of your own model ({name}): pass it with --model, or model= in Python"
        )
    adapter = _look_up(name)
    given = preprocessing or {}
    set_preprocessing(adapter, given.get("input_size"), given.get("mean"), given.get("std"))
    restore_cropping(adapter, given)
    if pretrained:
        if weights is None and not source.get("pretrained", True):
            raise AmcError(f"this run is of {name} with your own weights: give --weights")
        adapter.use(None if weights is None else Weights(weights))
        return adapter
    classes = source.get("num_classes", adapter.num_classes)
    if type(classes) is not int or not 0 <= classes <= 1_000_000:
        raise AmcError(f"the checkpoint's number of classes is not valid: {classes!r}")
    adapter.num_classes, adapter.aux, adapter.source = classes, bool(source.get("aux")), source
    return adapter


def in_registry(name: str) -> bool:
    return name in BUILTINS or name in SHORT_NAMES or name.startswith(("timm:", "torchvision:"))


def _look_up(name: str) -> NamedAdapter:
    if name in BUILTINS:
        return BuiltinAdapter(name)
    library, _, rest = SHORT_NAMES.get(name, name).partition(":")
    if library == "timm":
        return TimmAdapter(rest)
    if library == "torchvision":
        return TorchvisionAdapter(rest)
    raise _unknown(name, [*SHORT_NAMES, *BUILTINS, *_timm_names(), *_torchvision_names()])


def _timm_names() -> list[str]:
    import timm

    return [f"timm:{name}" for name in timm.list_models()]


def _torchvision_names() -> list[str]:
    from torchvision import models

    names = models.list_models(models) + models.list_models(models.segmentation)
    return [f"torchvision:{name}" for name in names]


def _unknown(name: str, known: Iterable[str]) -> AmcError:
    """Suggest the nearest names. Library prefixes are left out, as they would all look alike."""
    wanted = name.rpartition(":")[2].lower()
    by_bare: dict[str, list[str]] = {}
    for full in known:
        by_bare.setdefault(full.rpartition(":")[2].lower(), []).append(full)
    exact = [bare for bare in (wanted, wanted.partition(".")[0]) if bare in by_bare]
    close = exact[:1] or difflib.get_close_matches(wanted, by_bare, n=3)
    if suggestions := [full for bare in close for full in by_bare[bare]][:3]:
        return AmcError(f"unknown model {name!r}; did you mean {' or '.join(suggestions)}?")
    return AmcError(
        f"unknown model {name!r}; use {', '.join([*SHORT_NAMES, *BUILTINS])}, "
        "timm:NAME, torchvision:NAME or file.py:NAME"
    )
