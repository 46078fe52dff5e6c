"""Models by name: what the model families share, and how a name finds its family."""

import difflib
import os
import pkgutil
import textwrap
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from amc.data import Batch
from amc.data.seeding import seeded
from amc.envs.adapters.base import Adapter, Build
from amc.envs.adapters.families import FAMILIES, SHORT_NAMES
from amc.envs.adapters.options import Size, Statistic, restore_cropping, set_preprocessing
from amc.envs.adapters.weights import Weights
from amc.errors import AmcError, first_line


class NamedAdapter(Adapter):
    """The base class of a model family.

    A family's constructor takes the name without its prefix, and downloads nothing. It sets `name`,
    `model`, `num_classes`, `published` and the preprocessing, or raises `unknown_model`.
    """

    model: str
    """The full name, which gives the same weights whatever the library's default becomes."""
    num_classes: int
    published: bool
    """Whether there are weights to download."""
    any_channels = False
    """Whether `create` follows the number of channels in `input_size`."""
    pretrained = False
    weights: Weights | None = None

    @staticmethod
    def names() -> list[str]:
        """The full names to suggest in place of an unknown one."""
        return []

    @abstractmethod
    def create(self, num_classes: int, pretrained: bool) -> nn.Module:
        """A new model, with the published weights or with random ones."""

    def build(self) -> nn.Module:
        with seeded(0):
            model = self._download() if self.pretrained else self.create(self.num_classes, False)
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
        }
        self._note_training(self.pretrained)

    def restore(self, source: Mapping[str, Any]) -> None:
        """Take the architecture from the `source` that a checkpoint records, without weights."""
        classes = source.get("num_classes", self.num_classes)
        if type(classes) is not int or not 0 <= classes <= 1_000_000:
            raise AmcError(f"the checkpoint's number of classes is not valid: {classes!r}")
        self.num_classes, self.source = classes, source
        self._note_training(source.get("pretrained", True))

    def _note_training(self, pretrained: bool) -> None:
        """A classifier with the user's own weights may have been trained for anything."""
        self._knows_outputs = pretrained or not self.num_classes

    def _fit_head(self, weights: Weights) -> None:
        marker = 7  # The classifier is the last weight that takes this many rows when asked to.
        with seeded(0):
            state = self.create(marker, False).state_dict()
        heads = [key for key, value in state.items() if value.ndim > 1 and len(value) == marker]
        head = weights.named_as(state).get(heads[-1]) if heads else None
        if head is not None and head.ndim > 1:
            self.num_classes = len(head)

    def _download(self) -> nn.Module:
        try:
            return self.create(self.num_classes, True)
        except Exception as error:  # The hub's client and urllib share no base class.
            cause = textwrap.shorten(first_line(error), 120)
            raise AmcError(
                f"cannot download the weights of {self.model}; check the connection, "
                f"or give --weights ({cause})"
            ) from error

    def _count_classes(self, build: Build, batch: Batch) -> int | None:
        return self.num_classes if self.num_classes > 1 else None


def by_name(
    name: str, weights: Weights | None, input_size: Size, mean: Statistic, std: Statistic
) -> NamedAdapter:
    """The adapter for a short name or `PREFIX:NAME`. Nothing is downloaded."""
    adapter = _look_up(name)
    own_size = adapter.input_size
    set_preprocessing(adapter, input_size, mean, std)
    assert own_size and adapter.input_size
    if own_size[0] != adapter.input_size[0] and not adapter.any_channels:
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
    if not pretrained:
        adapter.restore(source)
    elif weights is None and not source.get("pretrained", True):
        raise AmcError(f"this run is of {name} with your own weights: give --weights")
    else:
        adapter.use(None if weights is None else Weights(weights))
    return adapter


def in_registry(name: str) -> bool:
    """Whether the name has a family's prefix, or is one of those that need none."""
    prefix = _prefix(name)
    return prefix in FAMILIES if prefix else name in _bare_names()


def _look_up(name: str) -> NamedAdapter:
    if not in_registry(name):
        known = [each for prefix in FAMILIES for each in _family(prefix).names()]
        raise unknown_model(name, [*SHORT_NAMES, *known])
    name = SHORT_NAMES.get(name, name)
    return _family(prefix := _prefix(name))(name.removeprefix(prefix))


def _prefix(name: str) -> str:
    return name[: name.find(":") + 1]


def _family(prefix: str) -> Any:
    return pkgutil.resolve_name(FAMILIES[prefix])


def _bare_names() -> list[str]:
    return [*SHORT_NAMES, *_family("").names()]


def unknown_model(name: str, known: Iterable[str]) -> AmcError:
    """Suggest the nearest names. Library prefixes are left out, as they would all look alike."""
    wanted = name.rpartition(":")[2].lower()
    by_bare: dict[str, list[str]] = {}
    for full in known:
        by_bare.setdefault(full.rpartition(":")[2].lower(), []).append(full)
    exact = [bare for bare in (wanted, wanted.partition(".")[0]) if bare in by_bare]
    close = exact[:1] or difflib.get_close_matches(wanted, by_bare, n=3)
    if suggestions := [full for bare in close for full in by_bare[bare]][:3]:
        return AmcError(f"unknown model {name!r}; did you mean {' or '.join(suggestions)}?")
    forms = [*_bare_names(), *(f"{prefix}NAME" for prefix in FAMILIES if prefix)]
    return AmcError(f"unknown model {name!r}; use {', '.join(forms)} or file.py:NAME")
