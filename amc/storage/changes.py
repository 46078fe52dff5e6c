"""How a pruned module differs from its original, and how to make one from the other.

The differences are found by comparing the two modules, so nothing here knows a layer type, and
applying them needs no tracing.
"""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amc.errors import AmcError
from amc.graph.copying import clone, move
from amc.graph.transient import NOTE, note_transient, transient

Shape = list[int] | None
PROFILER_BUFFERS = ("total_ops", "total_params")
"""thop leaves these in a model that it has counted."""


@dataclass(frozen=True)
class Changes:
    """JSON data that, with the tensors, turns the original architecture into the pruned one."""

    shapes: dict[str, list[Shape]]
    """[before, after] of each state-dict entry that changed shape; None where there is none."""
    attributes: dict[str, list[Any]]
    """[before, after] of each plain attribute that changed, such as `conv.out_channels`."""
    tied: dict[str, str]
    """Further names of a tensor, each with the name under which it is stored."""
    extras: list[str]
    """Tensors that a state dict leaves out: non-persistent buffers and plain attributes."""
    transient: dict[str, str] = field(default_factory=dict)
    """The attributes that a call of the model changes, each with how it is reset."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Changes":
        """Read these fields from a manifest or a header, which has others too."""
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


def compare(original: nn.Module, pruned: nn.Module) -> tuple[Changes, dict[str, Tensor]]:
    """The changes, and a CPU copy of every tensor of `pruned` but for its transient state."""
    resets = transient(pruned)
    old, new = _state(original, resets), _state(pruned, resets)
    shapes = {
        name: [_shape(old.get(name)), _shape(new.get(name))]
        for name in old | new
        if _shape(old.get(name)) != _shape(new.get(name))
    }
    # What `forward` has left on the pruned model alone is a cache, which it will fill again.
    before = {name: value for name, value in _members(original, resets) if value is not None}
    after = {name: value for name, value in _members(pruned, resets) if name in before}
    extras = {name: value for name, value in after.items() if isinstance(value, Tensor)}
    attributes = {
        name: [_encode(before[name]), _encode(value)]
        for name, value in after.items()
        if _is_plain(value) and _is_plain(before[name]) and _encode(before[name]) != _encode(value)
    }
    extras |= _lasting(pruned, resets)
    tensors, tied, homes = {}, {}, dict[int, str]()
    for name, tensor in (new | extras).items():
        if homes.setdefault(id(tensor), name) == name:
            tensors[name] = _dense(tensor)
        else:
            tied[name] = homes[id(tensor)]
    unlisted = [name for name in extras if name not in new]
    return Changes(shapes, attributes, tied, unlisted, resets), tensors


def apply(model: nn.Module, changes: Changes, tensors: dict[str, Tensor]) -> nn.Module:
    """A pruned copy of `model`, on the CPU and in eval mode. Its weights need not be trained."""
    wrong = misfits(model, changes, tensors)
    # Version 0.4.0 stored thop's counters, which a fresh model lacks.
    counters = {name for name in wrong if name.rpartition(".")[2] in PROFILER_BUFFERS}
    _check_fit(model, {name: shapes for name, shapes in wrong.items() if name not in counters})
    homes = {name: name for name in tensors if name not in counters} | changes.tied

    old = dict(_members(model))
    modules = dict(model.named_modules(remove_duplicate=False))
    new = dict(tensors)
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        if owner in modules and attribute in modules[owner]._parameters:
            trainable = old[name] is None or old[name].requires_grad
            new[name] = nn.Parameter(tensor, requires_grad=trainable)

    # Through the memo, a weight that a plain list also refers to is replaced there too.
    memo = {id(old[name]): new[name] for name in new if isinstance(old.get(name), Tensor)}
    pruned = clone(model, memo)
    values = {name: None for name, (_, after) in changes.shapes.items() if after is None}
    attributes = {name: _decode(after) for name, (_, after) in changes.attributes.items()}
    modules = dict(pruned.named_modules(remove_duplicate=False))
    for name, value in {**values, **attributes, **{n: new[h] for n, h in homes.items()}}.items():
        owner, _, attribute = name.rpartition(".")
        if owner not in modules:
            raise AmcError(f"the checkpoint is of another model: this one has no module {owner}")
        setattr(modules[owner], attribute, value)
    note_transient(pruned, changes.transient)
    return move(pruned, "cpu").eval()


def first_difference(model: nn.Module, other: nn.Module) -> str | None:
    """The name of a submodule, tensor or attribute in which the two differ, if there is one."""
    classes = [{name: type(m) for name, m in each.named_modules()} for each in (model, other)]
    changes, _ = compare(model, other)
    theirs = dict(_members(other, changes.transient))
    names = [name for name, _ in classes[0].items() ^ classes[1].items()]
    names += [*changes.shapes, *changes.attributes]
    names += [
        name
        for name, ours in _members(model)
        if isinstance(ours, Tensor)
        and isinstance(theirs.get(name), Tensor)
        and not np.array_equal(_bytes(ours), _bytes(theirs[name]))
    ]
    return min(names, default=None)


def weights_hash(model: nn.Module, without: Collection[str] = ()) -> str:
    """SHA-256 of the state dict, whatever the device, memory format or file that it came from."""
    digest = hashlib.sha256()
    for name, tensor in sorted(_state(model, without).items()):
        digest.update(f"{name} {tensor.dtype} {_shape(tensor)}\n".encode())
        digest.update(_bytes(tensor).data)
    return digest.hexdigest()


def misfits(
    model: nn.Module, changes: Changes, tensors: dict[str, Tensor]
) -> dict[str, tuple[Shape, Shape]]:
    """Where `model` is not the original architecture: a tensor's shape in it, and in that."""
    saved = tensors | {name: tensors[home] for name, home in changes.tied.items()}
    expected = {name: _shape(t) for name, t in saved.items() if name not in changes.extras}
    expected |= {name: before for name, (before, _) in changes.shapes.items()}
    found = {name: _shape(tensor) for name, tensor in _state(model, changes.transient).items()}
    pairs = {name: (found.get(name), expected.get(name)) for name in expected | found}
    return {name: (here, there) for name, (here, there) in pairs.items() if here != there}


def _check_fit(model: nn.Module, wrong: dict[str, tuple[Shape, Shape]]) -> None:
    if wrong:
        name, shapes = next(iter(wrong.items()))
        here, there = ("absent" if shape is None else shape for shape in shapes)
        more = f" ({len(wrong)} tensors differ)" if len(wrong) > 1 else ""
        raise AmcError(
            f"the checkpoint is of another model: {name} is {here} in this "
            f"{type(model).__name__} and {there} in the one that was pruned{more}"
        )


def _lasting(model: nn.Module, resets: dict[str, str]) -> dict[str, Tensor]:
    """The transient tensors that the next call reads: a buffer's values, or only a pruned shape."""
    state, found = _state(model), {}
    for name, value in _members(model):
        if isinstance(value, Tensor) and resets.get(name) == "zero":
            found[name] = torch.zeros_like(value)
        elif name in state and resets.get(name) == "keep":
            found[name] = value
    return found


def _members(model: nn.Module, without: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Every parameter, buffer and attribute of every submodule, by its dotted name."""
    bookkeeping, skipped = {*vars(nn.Module()), NOTE}, _places(model, without)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if name not in bookkeeping and (id(module), name) not in skipped:
                yield f"{path}.{name}" if path else name, value


def _state(model: nn.Module, without: Collection[str] = ()) -> dict[str, Tensor]:
    """Parameters and persistent buffers. Unlike `state_dict`, no hook can rename them."""
    skipped = _places(model, without)
    return {
        f"{path}.{name}" if path else name: tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in {**module._parameters, **module._buffers}.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
        if (id(module), name) not in skipped
    }


def _places(model: nn.Module, names: Collection[str]) -> set[tuple[int, str]]:
    """The module and attribute of each name. A module that is used twice has several names."""
    modules = dict(model.named_modules(remove_duplicate=False)) if names else {}
    return {(id(modules.get(path)), name) for path, _, name in (x.rpartition(".") for x in names)}


def _shape(tensor: Tensor | None) -> Shape:
    return None if tensor is None else list(tensor.shape)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _bytes(tensor: Tensor) -> np.ndarray:
    return _dense(tensor).flatten().view(torch.uint8).numpy()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.integer)


def _encode(value: Any) -> Any:
    """Encode as JSON, in which a tuple and a dict's integer keys would otherwise change type."""
    if isinstance(value, dict):
        return {"dict": [_encode(list(item)) for item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value))}
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    return int(value) if isinstance(value, np.integer) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        [(kind, content)] = value.items()
        return {"dict": dict, "tuple": tuple, "float": float}[kind](_decode(content))
    return [_decode(item) for item in value] if isinstance(value, list) else value
