"""Record a model's ATen operators, as `torch.export` would name them, in a plain list."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from amc.data.seeding import seeded
from amc.errors import AmcError
from amc.graph.slicing import copy_with, named_tensors
from amc.quiet import quietly

Forward = Callable[[nn.Module, Any], Any]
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
        if type(self.error).__name__ == "GuardOnDataDependentSymNode":
            cause = "what it does next depends on a tensor's values"
        mode = " in train mode" if self.training else ""
        place = f" at {source}" if source else ""
        raise AmcError(f"cannot trace the model{mode}{place}: {cause}") from self.error


@quietly()
def capture(model: nn.Module, forward: Forward, batch: Any, training: bool) -> Program:
    """Trace `forward(model, batch)` on fake tensors, which have shapes and no values."""
    # These take seconds to import, which opening a checkpoint should not wait for.
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
    from torch._export.utils import _compiling_state_context
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    fakes = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
    twin = copy_with(model, lambda _, tensor: fakes.from_tensor(tensor)).train(training)
    batch = tree_map_only(Tensor, lambda tensor: fakes.from_tensor(tensor.detach()), batch)
    recorder = _Recorder(program := Program(training), twin)
    try:
        # Inference mode keeps operators such as `linear` whole. The last two are `torch.export`'s:
        # they turn off fused fast paths and checks of values, and let a size depend on the data.
        with (
            seeded(0),  # a `forward` may call `random`
            torch.inference_mode(),
            fakes,
            recorder,
            _compiling_state_context(),
            _NonStrictTorchFunctionHandler(),
        ):
            outputs = forward(twin, batch)
    except Exception as error:  # the model has no one error type; `Program.check` reports it
        program.error, program.failed_in = error, recorder.raised_in.get(id(error), "")
    else:
        program.outputs = recorder.values(_tensors(outputs, set()))
    return program


class _Recorder(TorchDispatchMode):
    """Adds each operator that runs to `program`, with the module of `model` that called it."""

    supports_higher_order_operators = True

    def __init__(self, program: Program, model: nn.Module) -> None:
        super().__init__()
        self.program, self.running = program, [""]
        self.raised_in: dict[int, str] = {}
        # Each tensor is held, so that no other takes its id.
        self.known = {id(x): (x, _value(x, name)) for name, x in named_tensors(model).items()}
        for name, module in model.named_modules():
            module.forward = self._watched(module.forward, name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = re.sub(r"(?<!_)_$", "", func.name().removeprefix("aten::").partition(".")[0])
        if name.startswith(("prim::", "_assert")):
            return func(*args, **kwargs or {})
        named, inputs = (
            self._arguments(func, args, kwargs),
            self.values(tree_leaves((args, kwargs))),
        )
        pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
        op = Op(name, named, inputs, [], pointwise, self.running[-1], _source(_forwards()))
        self.program.ops.append(op)  # if it fails, it stays without outputs
        result = func(*args, **kwargs or {})
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        op.outputs = list(map(_value, made))
        if name in _IDENTITIES and inputs and made and op.outputs[0].shape == inputs[0].shape:
            self.program.ops.pop().outputs[0] = inputs[0]
        self.known |= {id(x): (x, value) for x, value in zip(made, op.outputs, strict=True)}
        return result

    def values(self, leaves: Iterable[Any]) -> list[Value]:
        """Of the tensors among these, each once."""
        return list(dict.fromkeys(self._find(x) for x in leaves if isinstance(x, Tensor)))

    def _find(self, tensor: Tensor) -> Value:
        return self.known.setdefault(id(tensor), (tensor, _value(tensor)))[1]

    def _arguments(self, func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        if (schema := getattr(func, "_schema", None)) is None:
            return {}
        named = {
            argument.name: args[i] if i < len(args) else argument.default_value
            for i, argument in enumerate(schema.arguments)
        }
        return tree_map_only(Tensor, self._find, named | (kwargs or {}))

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


def _forwards() -> list[tuple[str, int]]:
    """Where each `forward` that is running stands, the innermost last."""
    frames = traceback.walk_stack(inspect.currentframe())
    return [(f.f_code.co_filename, n) for f, n in frames if f.f_code.co_name == "forward"][::-1]


def _source(frames: list[tuple[str, Any]]) -> str:
    ours = (torch.__file__.removesuffix("__init__.py"), __file__, "<")
    places = [f"{file}:{line}" for file, line in frames if not file.startswith(ours)]
    return places[-1] if places else ""
