"""Objects as bytes for another process of the same run, with the user's own code in them."""

import io
import pickle
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch.serialization import default_restore_location

from amc.errors import AmcError, first_line

INSTALLED_EVERYWHERE = {"amc", "numpy", "timm", "torch", "torchvision"}


class _Pickler(cloudpickle.Pickler):
    """Sends classes and functions by value, unless they come from an installed package: a worker
    may not have the user's files, and cannot import `file.py:name` by the name that it has here."""

    def dump(self, obj: Any) -> None:
        before = cloudpickle.list_registry_pickle_by_value()
        try:
            super().dump(obj)
        finally:
            for name in cloudpickle.list_registry_pickle_by_value() - before:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType | ModuleType):
            name = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            if (module := sys.modules.get(name)) and _is_users(module):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(obj)


def _is_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    if module.__name__.partition(".")[0] in INSTALLED_EVERYWHERE or not file.endswith(".py"):
        return False
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def pack(obj: Any) -> bytes:
    buffer = io.BytesIO()
    pickling = SimpleNamespace(__name__=__name__, Pickler=_Pickler)
    try:
        torch.save(obj, buffer, pickling, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise AmcError(
            f"the model, its adapter or its data cannot be sent to workers ({first_line(error)}): "
            "take that part out, or use --workers 1"
        ) from error
    return buffer.getvalue()


def unpack(packed: bytes, device: torch.device | str) -> Any:
    """With the tensors that were on an accelerator on `device`, as its index differs here."""

    def place(storage: Any, location: str) -> Any:
        return default_restore_location(storage, location if location == "cpu" else str(device))

    return torch.load(io.BytesIO(packed), place, weights_only=False)
