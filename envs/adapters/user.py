"""Make an adapter from what the user passes as `model`: a name, "file.py:name" or an object."""

import copy
import difflib
import hashlib
import importlib.util
import os
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from amc.data.seeding import seeded
from amc.envs.adapters.base import Adapter, Build
from amc.envs.adapters.named import NamedAdapter, by_name
from amc.envs.adapters.options import Size, Statistic, set_preprocessing
from amc.envs.adapters.plain import fold_parametrizations, remove_profiler
from amc.envs.adapters.weights import Weights
from amc.errors import AmcError, users_code
from amc.graph.copying import clone
from amc.graph.slicing import named_tensors
from amc.graph.transient import NOTE, stateless, transient, with_history
from amc.settings import names_code
from amc.storage.checkpoint import Checkpoint


class ModuleAdapter(Adapter):
    """A model that is already built."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.name = type(_inner(module)).__name__

    def build(self) -> nn.Module:
        return self.module


def resolve(
    model: str | nn.Module | Adapter,
    weights: str | os.PathLike[str] | None = None,
    input_size: Size = None,
    mean: Statistic = None,
    std: Statistic = None,
) -> Adapter:
    """The adapter for a name, "file.py:name", a module or an adapter, which is left unchanged.

    Its `build` returns a float32 copy, free of DataParallel and torch.compile wrappers, of thop's
    counters, and of parametrizations. Its `forward` leaves no transient state on the model.
    """
    unchanged = all(option is None for option in (weights, input_size, mean, std))
    if isinstance(model, Adapter) and model.source and unchanged:
        return model  # resolved before
    loaded = None if weights is None else Weights(weights)
    if isinstance(model, str) and not names_code(model):
        return by_name(model, loaded, input_size, mean, std)

    adapter = _from_file(model) if isinstance(model, str) else _from_object(model, "model")
    set_preprocessing(adapter, input_size, mean, std)
    if isinstance(adapter, NamedAdapter):
        adapter.use(loaded or adapter.weights)
        return adapter
    adapter.name = adapter.name or type(adapter).__name__
    origin = model if isinstance(model, str) else f"python:{adapter.name}"
    adapter.source = adapter.source or {"model": origin}
    if isinstance(adapter.leave_alone, str):
        adapter.leave_alone = (adapter.leave_alone,)
    vars(adapter)["build"] = partial(_build, adapter.build, loaded, adapter.name)
    vars(adapter)["forward"] = stateless(adapter.forward)
    return adapter


def as_given(adapter: Adapter) -> Adapter:
    """The same adapter, but its model keeps its parametrizations and thop's counters.

    Runs that version 0.4.0 wrote are of that model.
    """
    if isinstance(build := adapter.build, partial) and build.func is _build:
        adapter = copy.copy(adapter)
        vars(adapter)["build"] = partial(build, plain=False)
    return adapter


def build_for(adapter: Adapter, checkpoint: Checkpoint) -> tuple[Adapter, nn.Module]:
    """The unpruned model in the form that the checkpoint is of, and the adapter that builds it."""
    model, other = adapter.build(), as_given(adapter)
    if other is adapter or checkpoint.fits(model):
        return adapter, model
    unchanged = other.build()
    return (other, unchanged) if checkpoint.fits(unchanged) else (adapter, model)


def _from_file(spec: str) -> Adapter:
    with seeded(0):
        target = _import_object(spec)
        if callable(target) and not isinstance(target, nn.Module | Adapter):
            with users_code(f"calling {spec}()"):
                target = target()
    adapter = _from_object(target, spec)
    if isinstance(target, nn.Module):
        adapter.name = spec.rpartition(":")[2]
    return adapter


def _import_object(spec: str) -> Any:
    """The object called `name` in `file.py`, from "file.py:name"."""
    file, _, name = spec.rpartition(":")
    if not name or not file.endswith(".py"):
        raise AmcError(f"say what to use from the file, as in {spec.rstrip(':')}:MyModel")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise AmcError(f"no such file: {file}")
    with users_code(f"importing {file}"):
        module = _import(path)
    if not hasattr(module, name):
        public = [key for key in vars(module) if not key.startswith("_")]
        close = difflib.get_close_matches(name, public, n=1)
        raise AmcError(f"{file} has no {name!r}" + (f"; did you mean {close[0]}?" if close else ""))
    return getattr(module, name)


def _import(path: Path) -> ModuleType:
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    # These stay on the path, as for a script: the file may import its siblings inside functions.
    for folder in map(str, (root, path.parent)):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    # The digest keeps a model.py from replacing another module of that name.
    unique = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    name = ".".join([*path.parent.relative_to(root).parts, unique])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_object(model: Any, what: str) -> Adapter:
    if isinstance(model, Adapter):
        return copy.copy(model)
    if isinstance(model, nn.Module):
        return ModuleAdapter(model)
    found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise AmcError(f"{what} must give an nn.Module or an amc.Adapter, not {found}")


def _build(build: Build, weights: Weights | None, name: str, plain: bool = True) -> nn.Module:
    with seeded(0), torch.enable_grad(), users_code(f"building {name}"):
        built = build()
        if not isinstance(built, nn.Module):
            raise AmcError(f"{name}.build() must return an nn.Module, not {type(built).__name__}")
        if isinstance(built, torch.jit.ScriptModule):
            raise AmcError("a TorchScript model cannot be pruned: pass the module it was made from")
        for key, tensor in named_tensors(built).items():
            if is_lazy(tensor) or tensor.is_meta:
                raise AmcError(f"{key} has no values yet: run or load {name} before passing it")
        model = clone(_inner(built)).float()
    for module in model.modules():  # It goes on into the children that have just been unwrapped.
        children = module._modules
        children |= {key: _inner(child) for key, child in children.items() if child is not None}
    if plain:
        remove_profiler(model)
    if weights is not None:
        weights.load_into(model)
    if plain:
        with seeded(0), users_code(f"computing the weights of {name}"):
            fold_parametrizations(model)
    # The copy has lost the autograd history, which is the only sign of some activations.
    suspects = set(with_history(_inner(built))) - named_tensors(model).keys()
    if suspects:
        vars(model)[NOTE] = dict.fromkeys(sorted(suspects), "keep") | transient(model)
    return model


def _inner(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _inner(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else _inner(compiled)
