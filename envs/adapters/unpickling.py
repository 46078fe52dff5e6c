"""Find the tensors in a weights file, without importing or running anything that it names."""

import os
import pickle
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from safetensors.torch import load_file
from torch import Tensor

from amc.errors import AmcError
from amc.graph.slicing import dotted

StateDict = dict[str, Tensor]

_REBUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
    "torch.Size": torch.Size,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_sparse_tensor": torch._utils._rebuild_sparse_tensor,
    # These wrap a plain tensor, which is all that is needed.
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
}


class _Placeholder:
    """A stand-in for any other class or function, which only keeps what it is given."""

    name = ""
    contents: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Placeholder":
        self = super().__new__(cls)
        self.contents = {}
        return self

    def __call__(self, *args: Any) -> "_Placeholder":
        return type(self)()

    def __setstate__(self, state: Any) -> None:
        self.contents.update(state if isinstance(state, dict) else {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self[len(self.contents)] = value


class _Unpickler(pickle.Unpickler):
    """Unlike torch's restricted unpickler, this reads any protocol and skips unknown objects."""

    def find_class(self, module: str, name: str) -> Any:
        if rebuild := _REBUILDERS.get(f"{module}.{name}"):
            return partial(rebuild)  # A pickle can set attributes, so it gets an object of its own.
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)
        return type("Placeholder", (_Placeholder,), {"name": f"{module}.{name}"})

    def load(self) -> Any:
        # Given a module's class, the loader of torch's older format would look up its source.
        if storage := getattr(self, "persistent_load", None):
            unpickler: Any = self
            unpickler.persistent_load = lambda key: key[1] if key[0] == "module" else storage(key)
        return super().load()


_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


def read_state_dicts(path: Path) -> dict[str, StateDict]:
    """Each collection of tensors in the file, by the dotted keys that lead to it."""
    try:
        content = load_file(path) if path.suffix.lower() == ".safetensors" else _load(path)
        found = dict(_collections(content))
    except Exception as error:  # A damaged pickle can raise nearly any type.
        raise AmcError(
            f"cannot read {path} as a state dict or .safetensors: {_cause(path, error)}"
        ) from error
    if isinstance(content, _Placeholder) and (not found or _is_module(content)):
        raise AmcError(
            f"{path} holds a pickled {content.name}, and loading that could run code: "
            "save only the weights, with torch.save(model.state_dict(), path)"
        )
    if not found and not isinstance(content, Mapping):
        raise AmcError(f"{path} holds a {type(content).__name__}, not a state dict")
    if not found:
        keys = ", ".join(map(str, list(content)[:8])) or "none"
        raise AmcError(f"{path} has no PyTorch tensors; its keys are {keys}")
    return found


def _load(path: Path) -> Any:
    with warnings.catch_warnings(action="ignore"):  # torch warns of every protocol but its own.
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # TorchScript and tar archives, which need more than an unpickler, never get this far.
            return torch.load(path, map_location="cpu", pickle_module=_PICKLE, weights_only=False)


def _cause(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as unreadable:
        return str(unreadable.strerror)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the file with git lfs pull"
    if start[8:10] == b'{"' and path.suffix.lower() != ".safetensors":
        return "it is in the safetensors format, so its name must end in .safetensors"
    with suppress(BadZipFile, NotImplementedError, OSError, ValueError), ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            return "it is TorchScript; save torch.jit.load(path).state_dict() with torch.save"
    forced = os.getenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    if forced and isinstance(error.__context__, pickle.UnpicklingError):
        return "it holds more than tensors, which TORCH_FORCE_WEIGHTS_ONLY_LOAD forbids"
    return "it is damaged, or torch.save did not write it"


def _collections(content: Any) -> Iterator[tuple[str, StateDict]]:
    queue, seen = deque([("", content)]), set()
    while queue:
        place, node = queue.popleft()
        items = dict(_items(node))
        if tensors := {str(k): value for k, value in items.items() if isinstance(value, Tensor)}:
            yield place, tensors
        if items and id(node) not in seen:  # An object may refer to its parent.
            seen.add(id(node))
            queue += [(dotted(place, key), value) for key, value in items.items()]


def _items(node: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and values of a container, or the state dict of a pickled module."""
    if _is_module(node):
        state = node.contents
        for key, tensor in (state["_parameters"] | state["_buffers"]).items():
            if key not in state.get("_non_persistent_buffers_set", ()):
                yield key, tensor
        for name, child in state["_modules"].items():
            yield from ((dotted(name, key), tensor) for key, tensor in _items(child))
    elif isinstance(node, _Placeholder):
        yield from node.contents.items()
    elif isinstance(node, Mapping):
        yield from node.items()
    elif isinstance(node, list | tuple):
        yield from enumerate(node)


def _is_module(node: Any) -> bool:
    return isinstance(node, _Placeholder) and "_modules" in node.contents
