"""Record a model's ATen operators, as `torch.export` would name them, in a plain list."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from amc.data import Forward
from amc.data.seeding import seeded
from amc.errors import AmcError, first_line
from amc.graph.fakes import SYMBOLS, Fakes
from amc.graph.quiet import quietly
from amc.graph.slicing import copy_with, named_tensors
from amc.graph.transient import note_transient, transient

UNKNOWN = -1
"""The size of a dimension that depends on the data."""

# Whether these are recorded depends on strides and sizes, so two traces compare only without them.
_IDENTITIES = {
    "alias",
    "clone",
    "contiguous",
    "detach",
    "lift_fresh",
    "lift_fresh_copy",
    "slice",
    "to",
    "type_as",
}
_UNRECORDED = ("_assert", "_has_compatible_shallow_copy_type", "prim::", "profiler::")
_NOT_USERS = (torch.__file__.removesuffix("__init__.py"), __file__.removesuffix("capture.py"), "<")


@dataclass(eq=False)
class Value:
    """A tensor in the trace."""

    shape: tuple[int, ...]
    tensor: str | None = None
    """Its name, if it is one of the model's parameters or buffers."""


@dataclass(eq=False)
class Op:
    """One call of an operator."""

    name: str
    """The ATen name, without its overload or the underscore of an in-place variant."""
    args: dict[str, Any]
    """By the names in the operator's schema, with defaults filled in."""
    inputs: list[Value]
    outputs: list[Value]
    pointwise: bool
    module: str
    """The innermost module that was running."""
    source: str
    """`file:line` in the innermost `forward` that is not PyTorch's own."""
    sealed: bool = False
    """Whether it ran under `autocast` or `enable_grad`, where activations are not calibrated."""

    @property
    def site(self) -> tuple[str, str, int]:
        """What the calls from one place in the source have in common."""
        return self.source, self.name, sum(len(value.shape) for value in self.outputs[:1])

    def __str__(self) -> str:
        return f"{self.name} at {Path(self.source).name}" if self.source else self.name


@dataclass
class Program:
    """The operators of one call of the model, up to its error if it raised one."""

    training: bool
    ops: list[Op] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    error: Exception | None = None
    failed_in: str = ""
    """The module that raised the error."""

    def check(self) -> None:
        """Raise the model's error, if any, as one line that points into its source."""
        if self.error is None:
            return
        # This imports SymPy, which is slow, so it waits until it is needed.
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

        frames = traceback.extract_tb(self.error.__traceback__)
        source = _source((frame.filename, frame.lineno) for frame in reversed(frames))
        cause = first_line(self.error)
        if isinstance(self.error, GuardOnDataDependentSymNode):
            cause = "what it does next depends on a tensor's values"
        mode = " in train mode" if self.training else ""
        place = f" at {source}" if source else ""
        raise AmcError(f"cannot trace the model{mode}{place}: {cause}") from self.error


@quietly()
@torch.inference_mode(False)
def capture(model: nn.Module, forward: Forward, batch: Any, training: bool) -> Program:
    """Trace `forward(model, batch)` on a copy of the model. No layer is computed.

    Of a model with transient state, the second call is traced: its caches then hit at any widths.
    """
    fakes = Fakes()
    twin = copy_with(model, lambda _, tensor: fakes.like(tensor)).train(training)
    batch = tree_map_only(Tensor, fakes.like, batch)
    recorder = _Recorder(program := Program(training), twin, fakes)
    note_transient(twin, {})  # so that the first call's state stays
    try:
        with seeded(0), fakes.running(), recorder:  # a `forward` may call `random`
            if transient(model):
                known = dict(recorder.known)
                forward(twin, batch)
                recorder.known, program.ops = known, []
            outputs = forward(twin, batch)
    except Exception as error:  # the model has no one error type; `Program.check` reports it
        program.error, program.failed_in = error, recorder.raised_in.get(id(error), "")
    else:
        program.outputs = recorder.values(_tensors(outputs, set()))
    return program


class _Recorder(TorchDispatchMode):
    """Adds each operator that runs to `program`, with the module of `model` that called it."""

    supports_higher_order_operators = True

    def __init__(self, program: Program, model: nn.Module, fakes: Fakes) -> None:
        super().__init__()
        self.program, self.fakes, self.running = program, fakes, [""]
        self.raised_in: dict[int, str] = {}
        self.autocasts = _autocasts()
        # Each tensor is held, so that no other takes its id. TorchScript's stay real in any copy:
        # they cannot be sliced either, so they get no name.
        self.known = {
            id(x): (x, _value(x, name))
            for name, x in named_tensors(model).items()
            if not fakes.is_constant(x)
        }
        for name, module in model.named_modules():
            module.forward = self._watched(module.forward, name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, defaults, writes) = kwargs or {}, _describe(func)
        if name.startswith(_UNRECORDED):
            return func(*args, **kwargs)
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        leaves = _flat([*args, *kwargs.values()])
        written = _flat([given[key] for key in writes])
        named = {key: self._argument(given[key]) for key in defaults}
        pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
        inputs, sealed = (
            self.values(leaves),
            _autocasts() > self.autocasts or torch.is_grad_enabled(),
        )
        op = Op(name, named, inputs, [], pointwise, self.running[-1], _caller(), sealed)
        self.program.ops.append(op)  # if it fails, it stays without outputs
        if isinstance(func, torch._ops.HigherOrderOperator):
            args = [self._branch(x, op) if callable(x) else x for x in args]
        result = self.fakes.run(func, args, kwargs, leaves, written)
        made = [x for x in _flat([result]) if isinstance(x, Tensor)]
        op.outputs = list(map(_value, made))
        if name in _IDENTITIES and inputs and made and op.outputs[0].shape == inputs[0].shape:
            self.program.ops.pop().outputs[0] = inputs[0]
        elif name in ("item", "is_nonzero") and not isinstance(result, SYMBOLS):
            self.program.ops.pop()  # a constant, read as a number
        if len(written) == len(made):  # the model goes on with these, even if fakes stood in
            self.known |= {id(x): (x, value) for x, value in zip(written, op.outputs, strict=True)}
        self.known |= {id(x): (x, value) for x, value in zip(made, op.outputs, strict=True)}
        return result

    def values(self, leaves: Iterable[Any]) -> list[Value]:
        """Of the tensors among these, each once."""
        return list(dict.fromkeys(self._find(x) for x in leaves if isinstance(x, Tensor)))

    def _find(self, tensor: Tensor) -> Value:
        if id(tensor) not in self.known:
            self.known[id(tensor)] = tensor, _value(tensor)
        return self.known[id(tensor)][1]

    def _argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(self._argument, given))
        if isinstance(given, Tensor):
            return self._find(given)
        return None if isinstance(given, SYMBOLS) else given

    def _branch(self, function: Callable[..., Any], op: Op) -> Callable[..., Any]:
        """A function given to `torch.cond` or its like: what it reads from outside, `op` reads."""

        def branch(*args: Any, **kwargs: Any) -> Any:
            start = len(self.program.ops)
            with self:
                result = function(*args, **kwargs)
            inner, self.program.ops[start:] = self.program.ops[start:], []
            read = [value for each in inner for value in each.inputs] + self.values(_flat([result]))
            own = {value for each in inner for value in each.outputs}
            op.inputs += [v for v in dict.fromkeys(read) if v not in own and v not in op.inputs]
            return result

        return branch

    def _watched(self, forward: Callable[..., Any], name: str) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.running.append(name)
            try:
                return forward(*args, **kwargs)
            except Exception as error:
                self.raised_in.setdefault(id(error), name)
                raise
            finally:
                self.running.pop()

        return watched


@cache
def _describe(func: Any) -> tuple[str, dict[str, Any], list[str]]:
    """An operator's name, its arguments with their defaults, and those that it changes."""
    name = re.sub(r"(?<!_)_$", "", func.name().removeprefix("aten::").partition(".")[0])
    arguments = func._schema.arguments if hasattr(func, "_schema") else []
    writes = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    return name, {each.name: each.default_value for each in arguments}, writes


def _autocasts() -> int:
    """How many `autocast` blocks are open, those that turn it off included."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _flat(items: Iterable[Any]) -> list[Any]:
    return [y for x in items for y in (_flat(x) if isinstance(x, list | tuple) else [x])]


def _tensors(outputs: Any, seen: set[int]) -> Iterator[Tensor]:
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, Tensor):
            yield leaf
        elif id(leaf) not in seen and not isinstance(leaf, nn.Module | type):
            seen.add(id(leaf))  # a dataclass, or a container that PyTorch does not know
            if isinstance(leaf, dict | list | tuple):
                yield from _tensors(list(leaf.values() if isinstance(leaf, dict) else leaf), seen)
            slots = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
            yield from _tensors([getattr(leaf, "__dict__", {}), slots], seen)


def _value(tensor: Tensor, name: str | None = None) -> Value:
    return Value(tuple(n if isinstance(n, int) else UNKNOWN for n in tensor.shape), name)


def _caller() -> str:
    frame, forwards = inspect.currentframe(), []
    while frame is not None:
        if frame.f_code.co_name == "forward":
            forwards.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return _source(forwards)


def _source(frames: Iterable[tuple[str, Any]]) -> str:
    """The first of these that is in the user's code."""
    return next((f"{file}:{line}" for file, line in frames if not file.startswith(_NOT_USERS)), "")
