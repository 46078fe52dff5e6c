"""Transient state: what a model's forward leaves on it, such as caches and activations.

`find_transient` learns by trial which attributes those are and how each can be reset, and notes
that on the model. From then on, `stateless` calls leave the model as it was, and checkpoints leave
those attributes out.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from amc.data import Forward
from amc.data.seeding import seeded
from amc.graph.copying import clone, clone_sharing_parameters
from amc.graph.quiet import quietly
from amc.graph.slicing import dotted

NOTE = "_amc_transient"
"""The model's attribute that gives the reset of each transient attribute, by its dotted name."""
RESETS = ("clear", "none", "empty", "delete", "zero", "keep")
"""The resets, in order of preference. docs/checkpoints.md says what each one does."""

_ABSENT = object()
_BOOKKEEPING = {*vars(nn.Module()), NOTE}
_MUTABLE = (list, deque, set, dict)
_TUPLES = (tuple, torch.Size)
_LIBRARY = sys.stdlib_module_names - {"argparse", "types"} | {"torch", "numpy"}


def transient(model: nn.Module) -> dict[str, str]:
    """The reset of each attribute that is noted as transient."""
    return dict(vars(model).get(NOTE, {}))


def note_transient(model: nn.Module, resets: Mapping[str, str]) -> None:
    """Reset these attributes, and note them as the model's transient ones."""
    vars(model).pop(NOTE, None)
    if resets:
        vars(model)[NOTE] = dict(resets)
        for name, slot in _slots(model, resets).items():
            slot.reset(resets[name])


def with_history(model: nn.Module) -> list[str]:
    """The attributes that hold a tensor with autograd history, which is usually an activation."""
    return [
        name
        for name, slot in _slots(model).items()
        if any(isinstance(x, Tensor) and not x.is_leaf for x in _parts(slot.value))
    ]


def stateless(forward: Forward) -> Forward:
    """A `forward` that puts the model's transient attributes back after each call."""
    return partial(_call_and_restore, forward)


@quietly()
@torch.no_grad()
def find_transient(model: nn.Module, forward: Forward, batch: Any) -> None:
    """Find, reset and note the transient attributes of a model that is on the CPU.

    An attribute is transient if a call changes it. It gets the first reset after which the model
    answers as before. What cannot be reset and changes only in train mode is a learned statistic.
    """
    slots = _slots(model)
    trials = [_Trial(model, forward, each, False) for each in _variants(batch)]
    if not trials[0].called:  # an adapter that runs only parts of the model
        trials.append(_Trial(model, lambda whole, x: whole(tree_leaves(x)[0]), batch, False))
    trials.append(_Trial(model, forward, batch, True))
    changes = [trial.changed(slots) for trial in trials]
    in_eval = set().union(*changes[:-1])
    names = sorted(in_eval | changes[-1] | transient(model).keys())
    resets: dict[str, str] = {}

    def adopt(proposed: list[tuple[str, str]]) -> None:
        if all(trial.survives(resets | dict(proposed)) for trial in trials):
            resets.update(proposed)
        elif half := len(proposed) // 2:
            adopt(proposed[:half])
            adopt(proposed[half:])

    if names:
        warm = [_slots(trial.model) for trial in trials]
        options = {name: _options(slots.get(name), [w.get(name) for w in warm]) for name in names}
        # A cached value can go only after its key has gone, so a second round may do more.
        for rank in 2 * list(range(len(RESETS))):
            left = [(x, options[x][rank]) for x in names if x not in resets and options[x][rank:]]
            if left:
                adopt(left)
    note_transient(model, dict.fromkeys(sorted(in_eval), "keep") | resets)


@dataclass(frozen=True)
class _Slot:
    """An attribute or buffer of a module, or an attribute of an object that a module holds."""

    owner: Any
    name: str

    @property
    def table(self) -> dict[str, Any]:
        buffers = _buffers(self.owner)
        return buffers if self.name in buffers else vars(self.owner)

    @property
    def value(self) -> Any:
        return self.table.get(self.name, _ABSENT)

    @property
    def persistent(self) -> bool:
        is_buffer = self.table is not vars(self.owner)
        return is_buffer and self.name not in self.owner._non_persistent_buffers_set

    def reset(self, how: str) -> None:
        table, value = self.table, self.value
        if value is _ABSENT:
            return
        if how == "delete":
            del table[self.name]
        elif how == "none":
            table[self.name] = None
        elif how == "clear" and isinstance(value, _MUTABLE):
            value.clear()  # in place, since a hook may hold it too
        elif how == "clear" and type(value) in _TUPLES:
            table[self.name] = type(value)()
        elif how in ("empty", "zero"):
            blank = torch.zeros_like if how == "zero" else lambda x: x.new_empty(0)
            table[self.name] = _replaced(value, blank)

    def restore(self, table: dict[str, Any], value: Any) -> None:
        if value is _ABSENT or self.table is not table:
            self.table.pop(self.name, None)
        if value is not _ABSENT:
            table[self.name] = value


class _Trial:
    """A copy of the model that has been called on a batch, so that its caches hit."""

    def __init__(self, model: nn.Module, forward: Forward, batch: Any, training: bool) -> None:
        self.forward, self.batch = forward, batch
        # In train mode, some models write to their parameters.
        self.model = (clone if training else clone_sharing_parameters)(model).train(training)
        note_transient(self.model, {})
        calls = []
        with self.model.register_forward_pre_hook(lambda *_: calls.append(True)):
            self.outputs = self._run(self.model)
        self.called = bool(calls)
        """Whether the model's own `forward` ran."""

    def changed(self, before: dict[str, _Slot]) -> set[str]:
        """The attributes that the call changed, apart from the running statistics of training."""
        names = set()
        for name, slot in _slots(self.model).items():
            old, new = before[name].value if name in before else _ABSENT, slot.value
            same_shape = getattr(old, "shape", None) == getattr(new, "shape", None)
            if not (self.model.training and slot.persistent and same_shape) and not _same(old, new):
                names.add(name)
        return names

    def survives(self, resets: Mapping[str, str]) -> bool:
        """Whether the model answers as it did at first, after these resets."""
        if self.outputs is _ABSENT:
            return True
        twin = clone_sharing_parameters(self.model)
        note_transient(twin, resets)
        outputs = self._run(twin)
        # In train mode, statistics move with every call, and the outputs may move with them.
        return outputs is not _ABSENT and (twin.training or _same(outputs, self.outputs))

    def _run(self, model: nn.Module) -> Any:
        try:
            with seeded(0):
                outputs = self.forward(model, tree_map_only(Tensor, torch.clone, self.batch))
        except Exception:  # a model need not take other sizes, or train without targets
            return _ABSENT
        return [vars(x) if _is_record(x) else x for x in _parts(outputs)]


def _call_and_restore(forward: Forward, model: nn.Module, batch: Any) -> Any:
    if NOTE not in vars(model):
        return forward(model, batch)
    with ExitStack() as undo:
        for slot in _slots(model, transient(model)).values():
            undo.callback(slot.restore, slot.table, value := slot.value)
            if isinstance(value, Tensor):
                slot.table[slot.name] = value.clone()  # it may be changed in place
            for part in _parts(value):
                if isinstance(part, _MUTABLE):
                    content = list(part.items() if isinstance(part, dict) else part)
                    undo.callback(_refill, part, content)
        # New containers, since a model may return the very list that is about to be put back.
        return tree_map_only(Tensor, lambda x: x, forward(model, batch))


def _refill(container: Any, content: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in content:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(content)


def _variants(batch: Any) -> list[Any]:
    """The batch, and smaller ones that miss a cache that is keyed by any of its sizes."""

    def halved(axes: slice, x: Tensor) -> Tensor:
        for axis in range(x.ndim)[axes]:
            x = x.narrow(axis, 0, (x.shape[axis] + 1) // 2)
        return x.contiguous()

    axes = slice(0, 1), slice(1, 2), slice(2, None)
    return [batch, *(tree_map_only(Tensor, partial(halved, each), batch) for each in axes)]


def _options(before: _Slot | None, after: list[_Slot | None]) -> list[str]:
    """The resets to try on an attribute, given what it held before the trials and after each."""
    values = [slot.value for slot in (before, *after) if slot is not None]
    fits = {
        "clear": any(isinstance(x, _MUTABLE) or type(x) in _TUPLES for x in values),
        "empty": any(isinstance(x, Tensor) for value in values for x in _parts(value)),
        "keep": False,
    }
    fits["zero"] = fits["empty"]
    if before is not None and before.persistent and before.value is not None:
        fits |= {"none": False, "delete": False}  # the state dict keeps its keys
    first = ["delete"] if before is None else ["none"] if before.value is None else []
    return list(dict.fromkeys(first + [how for how in RESETS if fits.get(how, True)]))


def _slots(model: nn.Module, names: Mapping[str, str] | None = None) -> dict[str, _Slot]:
    """Every attribute by its dotted name, or only the named ones, which may be absent."""
    owners: dict[str, Any] = dict(model.named_modules())
    seen = set(map(id, owners.values()))
    queue = list(owners.items())
    for path, owner in queue:
        for name, value in vars(owner).items():
            if name in _BOOKKEEPING and not (name.startswith("_forward") and value):
                continue
            held = (x.__self__ if isinstance(x, MethodType) else x for x in _parts(value))
            for i, part in enumerate(x for x in held if _is_record(x) and id(x) not in seen):
                seen.add(id(part))
                label = dotted(path, name if part is value else f"{name}[{i}]")
                owners[label] = part
                queue.append((label, part))
    if names is None:
        places = [
            (path, name)
            for path, owner in owners.items()
            for name in (*vars(owner), *_buffers(owner))
        ]
    else:
        places = [name.rpartition(".")[::2] for name in names]
    return {
        dotted(path, name): _Slot(owners[path], name)
        for path, name in places
        if path in owners and name not in _BOOKKEEPING
    }


def _buffers(owner: Any) -> dict[str, Any]:
    """The owner's buffers. Those of a TorchScript module are out of reach."""
    buffers = vars(owner).get("_buffers")
    return buffers if isinstance(buffers, dict) else {}


def _is_record(value: Any) -> bool:
    """Whether the value is an object of the model's own, unlike a logger, function or tensor."""
    return (
        type(value).__module__.partition(".")[0] not in _LIBRARY
        and not isinstance(value, nn.Module | Tensor | type)
        and isinstance(getattr(value, "__dict__", None), dict)
    )


def _parts(value: Any) -> Iterator[Any]:
    """A value, and all that it holds through containers."""
    seen, queue = set(), [value]
    for part in queue:
        if not isinstance(part, (*_MUTABLE, tuple)):
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            queue += part.values() if isinstance(part, dict) else part
            yield part


def _replaced(value: Any, blank: Callable[[Tensor], Tensor]) -> Any:
    """The value with `blank(x)` for each tensor. Lists and dicts are changed in place."""
    if isinstance(value, Tensor):
        return blank(value)
    if isinstance(value, dict):
        _refill(value, [(key, _replaced(x, blank)) for key, x in value.items()])
    elif isinstance(value, list | deque):
        _refill(value, [_replaced(x, blank) for x in value])
    elif isinstance(value, tuple):
        return getattr(value, "_make", type(value))(_replaced(x, blank) for x in value)
    return value


def _same(a: Any, b: Any) -> bool:
    """Whether two values hold the same data. The attributes of objects are compared elsewhere."""
    ours, theirs = list(_parts(a)), list(_parts(b))
    return len(ours) == len(theirs) and all(map(_same_part, ours, theirs))


def _same_part(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return a.layout != torch.strided or bool(((a == b) | (a != a) & (b != b)).all())
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and (a.dtype.hasobject or a.tobytes() == b.tobytes())
    if isinstance(a, int | float | str | np.generic | torch.device | torch.dtype):
        return repr(a) == repr(b)  # as text, so that NaN equals NaN
    return not isinstance(a, dict) or len(a) == len(b)
