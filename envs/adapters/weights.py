"""Weights files as users have them. They load whole or not at all, and never run code."""

import argparse
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from amc.errors import AmcError

WRAPPERS = ("state_dict", "model", "model_state_dict", "net")
_WRAPPER_PARTS = ("module", "_orig_mod")  # left in keys by DataParallel and torch.compile
_PROFILER_BUFFERS = ("total_ops", "total_params")  # left in models by thop

# Inert things that training scripts save beside the weights: their options and best score.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


class Weights:
    """The tensors of a safetensors or `torch.save` file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.tensors = _unwrap(_read(self.path), self.path)

    def named_as(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The tensors under a model's own keys, where only the names of wrappers differ."""
        own = set(keys)
        known = {_bare(key): key for key in own}
        tensors = self.tensors
        # A training wrapper, such as a LightningModule, puts its attribute before every key.
        prefixes = {_bare(key).partition(".")[0] for key in tensors}
        if len(prefixes) == 1:
            inner = {_bare(key).partition(".")[2]: value for key, value in tensors.items()}
            if len(inner.keys() & known) > len(set(map(_bare, tensors)) & known.keys()):
                tensors = inner
        return {
            key if key in own else known.get(_bare(key), key): value
            for key, value in tensors.items()
            if key in own or not key.endswith(_PROFILER_BUFFERS)
        }

    def load_into(self, model: nn.Module) -> None:
        """Replace all of the model's weights, or none."""
        state = model.state_dict(keep_vars=True)
        tensors = self.named_as(state)
        # safetensors stores a shared tensor once, and old files have no batch counters.
        covered = {id(state[key]) for key in tensors if key in state}
        problems = [
            f"{key} is {tuple(value.shape)} in the file and {tuple(state[key].shape)} in the model"
            for key, value in tensors.items()
            if key in state and value.shape != state[key].shape
        ]
        missing = [
            f"{key} is missing"
            for key, value in state.items()
            if isinstance(value, Tensor)
            and id(value) not in covered
            and not key.endswith("num_batches_tracked")
        ]
        extra = [f"{key} is not in the model" for key in tensors if key not in state]
        if count := len(problems + missing + extra):
            shown = problems[:2] + missing[:2] + extra[:2]
            more = f"; and {count - len(shown)} more" if count > len(shown) else ""
            raise AmcError(f"{self.path} does not fit the model: {'; '.join(shown)}{more}")
        if broken := next((key for key, value in tensors.items() if value.isnan().any()), None):
            raise AmcError(f"{self.path} has NaN in {broken}")
        state.update(tensors)
        model.load_state_dict(state)


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_PARTS)


def _read(path: Path) -> Any:
    if not path.is_file():
        raise AmcError(f"no such weights file: {path}")
    # The context takes its entries off torch's list afterwards, even those that were there before.
    allowed = [item for item in _HARMLESS if item not in torch.serialization.get_safe_globals()]
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly any type.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise AmcError(
                f"{path} holds a pickled {named[1]}, and loading that could run code: "
                "save only the weights, with torch.save(model.state_dict(), path)"
            ) from error
        cause = error.strerror if isinstance(error, PermissionError) else "is it damaged?"
        raise AmcError(f"cannot read {path} as a state dict or .safetensors: {cause}") from error


def _unwrap(content: Any, path: Path) -> dict[str, Tensor]:
    if not isinstance(content, Mapping):
        raise AmcError(f"{path} holds a {type(content).__name__}, not a state dict")
    for key in WRAPPERS:
        if isinstance(content.get(key), Mapping):
            return _unwrap(content[key], path)
    tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        raise AmcError(
            f"{path} has no tensors, at the top or under {', '.join(WRAPPERS)}; "
            f"its keys are {', '.join(map(str, list(content)[:8])) or 'none'}"
        )
    return tensors
