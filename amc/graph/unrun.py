"""The parts of a model that the adapter's `forward` never runs, and what could reach them.

No statistics are gathered there, so nothing could make up for a lost channel: whatever could
reach them stays whole. The model's own `forward` shows what does, as far as it can be followed.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import wraps
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc.data import Forward
from amc.data.batches import default_forward
from amc.data.seeding import seeded
from amc.errors import AmcError, users_code
from amc.graph.capture import Program, Value, capture
from amc.graph.copying import clone
from amc.graph.flow import Flow, enclosing
from amc.graph.quiet import quietly
from amc.graph.slicing import named_tensors

Method = tuple[str, str]
"""The names of a module and of one of its methods."""
Calls = set[tuple[Method | None, Method]]
"""Pairs of a caller and what it called. None stands for code outside the model."""


def run_own_forward(model: nn.Module, batch: Any, calls: Calls | None = None) -> str | None:
    """Run a copy of the model on real tensors, note its `calls`, and return any failure."""
    twin, batch = clone(model).eval(), tree_map_only(Tensor, Tensor.clone, batch)
    if calls is not None:
        _watch(twin, lambda caller, method, _: calls.add((caller, method)))
    try:
        with users_code("the model's own forward"), quietly(), seeded(0), torch.no_grad():
            default_forward(twin, batch)
    except AmcError as error:
        return str(error)
    return None


def unread(model: nn.Module, programs: list[Program]) -> dict[str, str]:
    """The parameters and buffers that no operator reads, apart from counters and indices.

    Each maps to the largest module around it of which nothing ran, or else to itself.
    """
    ops = [op for program in programs for op in program.ops]
    read = {value.tensor for op in ops for value in op.inputs if value.tensor}
    ran = {op.module for op in ops}
    used = {name for inner in ran | read for name in enclosing(inner)} | {""}
    # The tensors of a TorchScript module have no names in a trace.
    scripts = {n for n, m in model.named_modules() if isinstance(m, torch.jit.ScriptModule)} & ran
    return {
        name: next(outer for outer in reversed(enclosing(name)) if outer not in used)
        for name, tensor in named_tensors(model).items()
        if name not in read and _is_weight(tensor) and scripts.isdisjoint(enclosing(name))
    }


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.is_floating_point() and tensor.numel() > 1)


class Boundary:
    """What passes in and out of some of the model's methods while the adapter runs it."""

    def __init__(self, model: nn.Module, forward: Forward, batch: Any) -> None:
        self._model, self._forward, self._batch = model, forward, batch
        self.calls: Calls = set()
        self.program(())

    def program(self, methods: Collection[Method]) -> Program:
        """A trace whose outputs are the arguments and results of `methods`."""

        def exposing(twin: nn.Module, batch: Any) -> list[Any]:
            passed = []

            def note(caller: Method | None, method: Method, values: Any) -> None:
                self.calls.add((caller, method))
                if method in methods:
                    passed.append(values)

            _watch(twin, note)
            self._forward(twin, batch)
            return passed

        program = capture(self._model, exposing, self._batch, training=False)
        program.check()
        return program

    def called_by(self, callers: Collection[Method | None]) -> set[Method]:
        return {method for caller, method in self.calls if caller in callers}

    def facing(self, calls: Calls) -> set[Method]:
        """The methods that the adapter runs and that, in `calls`, other code calls too."""
        traced = {method for _, method in self.calls}
        return {method for caller, method in calls if method in traced and caller not in traced}

    def around(self, names: Collection[str]) -> set[Method]:
        """The methods that are called by the adapter, or by a module that holds one of `names`."""
        holders = {outer for name in names for outer in enclosing(name)}
        return self.called_by({None, *(method for _, method in self.calls if method[0] in holders)})


def freeze_by_size(flow: Flow, program: Program, unrun: dict[str, str]) -> None:
    """Freeze what fits weights that nothing was seen to read: another method might use them.

    Args:
        flow: it has followed `program`.
        program: its outputs are what the modules around the weights get to see.
        unrun: the weights, as `unread` returns them.
    """
    holders = {outer for name in unrun for outer in enclosing(name)}
    made = [(op.module, value) for op in program.ops for value in op.outputs]
    near = [*program.outputs, *(value for module, value in made if module in holders)]
    layers = {name: flow.modules[name.rpartition(".")[0]] for name in unrun}
    widths = {name: _widths(layer) for name, layer in layers.items()}
    produced = {pair[1] for pair in widths.values() if pair}
    tensors = named_tensors(flow.modules[""])
    for name, top in unrun.items():
        if _fed_by_a_layer(flow, name, unrun):
            continue
        reason, pair = f"{top}, which the adapter does not run, may read them", widths[name]
        sizes = {pair[0]} if pair else set(tensors[name].shape) - {1}
        found = _fitting(near, sizes)
        if not found and pair and pair[0] not in produced:
            found = _fitting([value for _, value in made], sizes) + _pieces(flow, near, pair[0])
        flow.freeze((flow[value][axis] for value, axis in found), reason)


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """How many channels a layer reads and writes."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, nn.modules.conv._ConvNd):
        return module.in_channels, module.out_channels
    return None


def _fed_by_a_layer(flow: Flow, name: str, unrun: dict[str, str]) -> bool:
    """Whether a tensor comes after a layer in an `nn.Sequential` that never ran."""
    for inner in enclosing(name)[1:]:
        if inner == unrun[name] or unrun[name] == name:
            break
        parent = flow.modules[inner.rpartition(".")[0]]
        if type(parent).forward is nn.Sequential.forward:
            children = list(parent.children())
            before = children[: children.index(flow.modules[inner])]
            if any(_widths(module) for child in before for module in child.modules()):
                return True
    return False


def _fitting(values: list[Value], sizes: set[int]) -> list[tuple[Value, int]]:
    """The axes that have one of `sizes`, as they are or with the sample flattened."""
    return [
        (value, axis)
        for value in values
        for axis, n in enumerate(value.shape[1:], start=1)
        if n in sizes or prod(value.shape[1:]) in sizes
    ]


def _pieces(flow: Flow, values: list[Value], width: int) -> list[tuple[Value, int]]:
    """The axes that could add up to `width`, pooled or concatenated, with one fixed tensor."""
    axes = [(v, axis) for v in values for axis, dim in enumerate(flow[v]) if dim is not None]
    sizes = {value.shape[axis] for value, axis in axes}
    sums = {0, *(value.shape[1] for value in values if len(value.shape) > 1)}
    for total in range(width):
        if total in sums:
            sums.update(total + n for n in sizes)
    return [(value, axis) for value, axis in axes if width - value.shape[axis] in sums]


def _watch(model: nn.Module, note: Callable[[Method | None, Method, Any], None]) -> None:
    """From here on, tell `note` each call's caller, its method, and its arguments and result."""
    running: list[Method | None] = [None]

    def watched(function: Callable[..., Any], method: Method) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(method)
            try:
                result = function(*args, **kwargs)
            finally:
                running.pop()
            # The containers are copied, since the caller may go on to change them.
            note(running[-1], method, tree_map_only(Tensor, lambda x: x, (args, kwargs, result)))
            return result

        return call

    for name, module in model.named_modules():
        for method in {"forward", *_methods(module)}:
            if callable(function := getattr(module, method, None)):
                vars(module)[method] = watched(function, (name, method))


def _methods(module: nn.Module) -> Iterator[str]:
    """The names of the methods that the module's class adds to PyTorch's."""
    for cls in type(module).__mro__:
        if not cls.__module__.startswith("torch."):
            functions = (name for name, x in vars(cls).items() if inspect.isfunction(x))
            yield from (name for name in functions if not name.startswith("__"))
