"""Record a model's operators with `torch.export`, as a plain list."""

import logging
import operator
import random
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils._pytree import tree_leaves, tree_map

from amc.errors import AmcError
from amc.graph.slicing import copy_with, named_tensors

Forward = Callable[[nn.Module, Any], Any]
UNKNOWN = -1
"""The size of a dimension that depends on the data."""

# Whether these are recorded depends on strides and sizes, so two traces compare only without them.
_IDENTITIES = {
    "alias",
    "clone",
    "contiguous",
    "detach",
    "lift_fresh_copy",
    "slice",
    "to",
    "type_as",
}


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
        frames = traceback.extract_tb(self.error.__traceback__)
        source = _source([(frame.filename, frame.lineno) for frame in frames])
        cause = str(self.error).strip().partition("\n")[0] or type(self.error).__name__
        if isinstance(self.error, GuardOnDataDependentSymNode):
            cause = "what it does next depends on a tensor's values"
        mode = " in train mode" if self.training else ""
        place = f" at {source}" if source else ""
        raise AmcError(f"cannot trace the model{mode}{place}: {cause}") from self.error


def capture(model: nn.Module, forward: Forward, batch: Any, training: bool) -> Program:
    """Trace `forward(model, batch)`. No tensor is copied or computed."""
    program = Program(training)
    twin = copy_with(model, lambda _, tensor: tensor).train(training)
    for name, module in twin.named_modules():
        module.forward = _watched(module.forward, name, program)
    call = _Call(twin, _watched(forward, "", program), batch)
    tensors = tuple(leaf.detach() for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
    try:
        # Under no_grad, a model's own no_grad block is traced through like any other code.
        with _undisturbed(), preserve_node_meta(), torch.no_grad():
            exported = torch.export.export(call, tensors, strict=False)
    except Exception as error:  # export has no one error type; `Program.check` reports it
        program.error = program.error or error
        return program

    names = {id(tensor): name for name, tensor in named_tensors(twin).items()}
    paths = dict(call.named_parameters(remove_duplicate=False))
    paths |= call.named_buffers(remove_duplicate=False)  # type: ignore[arg-type]
    signature = exported.graph_signature
    state = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    _read(exported.graph, {k: names.get(id(paths.get(v))) for k, v in state.items()}, program)
    return program


class _Call(nn.Module):
    """Tensors in and tensors out, whatever containers the model uses."""

    def __init__(self, model: nn.Module, forward: Forward, batch: Any) -> None:
        super().__init__()
        self.model = model

        def call(model: nn.Module, tensors: Iterator[Tensor]) -> Any:
            refilled = tree_map(lambda x: next(tensors) if isinstance(x, Tensor) else x, batch)
            return forward(model, refilled)

        self.call = call

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return list(_tensors(self.call(self.model, iter(tensors)), set()))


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


def _watched(forward: Callable[..., Any], name: str, program: Program) -> Callable[..., Any]:
    """Label a module's operators, and hold its error back so that those before it survive."""

    def watched(*args: Any, **kwargs: Any) -> Any:
        if program.error is not None:
            return None
        try:
            with annotate({"amc_module": name}):
                return forward(*args, **kwargs)
        except Exception as error:
            if program.error is None:
                program.error, program.failed_in = error, name
            return None

    return watched


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep export's logs off the terminal, and make a `forward` that calls `random` repeat."""
    level, state = logging.root.manager.disable, random.getstate()
    logging.disable(logging.CRITICAL)
    random.seed(0)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
        random.setstate(state)


def _read(graph: fx.Graph, tensors: dict[str, str | None], program: Program) -> None:
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        inputs = _values(fx.map_arg(node.all_input_nodes, values.__getitem__))
        values[node] = result = tree_map(_value, node.meta.get("val"))
        if node.op == "placeholder" and result is not None:
            result.tensor = tensors.get(node.name)
        elif node.op == "output":
            program.outputs = inputs
        elif node.target is operator.getitem:
            values[node] = args[0] and args[0][args[1]]
        elif node.op == "call_function":
            op = _op(node, args, kwargs, inputs, _values(result))
            if op.name in _IDENTITIES and inputs and result and result.shape == inputs[0].shape:
                values[node] = inputs[0]
            elif not op.name.startswith("_assert"):
                program.ops.append(op)


def _op(node: fx.Node, args: Any, kwargs: Any, inputs: list[Value], outputs: list[Value]) -> Op:
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        name, named = getattr(node.target, "__name__", str(node.target)), {}
    else:
        name = re.sub(r"(?<!_)_$", "", schema.name.removeprefix("aten::"))
        named = {
            argument.name: args[i] if i < len(args) else argument.default_value
            for i, argument in enumerate(schema.arguments)
        } | kwargs
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    module = node.meta.get("custom", {}).get("amc_module", "")
    return Op(name, named, inputs, outputs, pointwise, module, _source(frames))


def _value(example: Any) -> Value | None:
    if not isinstance(example, Tensor):
        return None
    return Value(tuple(n if isinstance(n, int) else UNKNOWN for n in example.shape))


def _values(tree: Any) -> list[Value]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Value)]


def _source(frames: list[tuple[str, Any]]) -> str:
    ours = (torch.__file__.removesuffix("__init__.py"), __file__, "<")
    places = [f"{file}:{line}" for file, line in frames if not file.startswith(ours)]
    return places[-1] if places else ""
