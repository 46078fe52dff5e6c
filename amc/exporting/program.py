"""A model and its adapter's `forward` as one `torch.export` program, from tensors to tensors."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map, tree_map_only

from amc.data import Batch, Forward
from amc.errors import AmcError, first_line
from amc.graph.quiet import quietly


def trace(
    model: nn.Module, forward: Forward, batch: Batch, dynamic: Collection[str] = ()
) -> ExportedProgram:
    """The program of a `portable` model. It takes the batch's tensors in `named_inputs`' order.

    With `dynamic`, it takes only the inputs of those names, at any batch size. It is traced on
    zeros, since a program keeps its example.
    """
    return record(*as_module(model, forward, batch, dynamic), bool(dynamic))


def as_module(
    model: nn.Module, forward: Forward, batch: Batch, only: Collection[str] = ()
) -> tuple[nn.Module, list[Tensor]]:
    """A module that takes the batch's tensors, or `only` those named; and zeros for each."""
    blank = tree_map_only(Tensor, _zeros, batch)
    inputs = [x for name, x in named_inputs(blank).items() if not only or name in only]
    return _Call(model, forward, blank, inputs).eval(), inputs


def record(module: nn.Module, inputs: Sequence[Tensor], dynamic: bool) -> ExportedProgram:
    """The program of `module(*inputs)`."""
    shapes = ShapesCollection()
    for x in inputs if dynamic else ():
        shapes[x] = {0: Dim.DYNAMIC}
    with exporting("the model at any batch size" if dynamic else "the model"), torch.no_grad():
        return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes, strict=False)


def needed_inputs(model: nn.Module, forward: Forward, batch: Batch) -> list[str]:
    """The names of the batch's tensors that the outputs depend on, which leaves out labels."""
    names = list(named_inputs(batch))
    if len(names) == 1:
        return names
    program = trace(model, forward, batch)
    needed: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        changes_in_place = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if node.op == "output" or node in needed or changes_in_place:
            needed.update(node.all_input_nodes)
    placeholders = program.graph.find_nodes(op="placeholder")[-len(names) :]
    return [name for name, node in zip(names, placeholders, strict=True) if node in needed]


def named_inputs(batch: Batch) -> dict[str, Tensor]:
    """A dict's tensors by their keys; a tuple's as `input`, `input2` and so on."""
    if not isinstance(batch, Mapping):
        parts = batch if isinstance(batch, tuple | list) else [batch]
        batch = {f"input{i + 1 if i else ''}": part for i, part in enumerate(parts)}
    return _named(batch, taken=())


def named_outputs(outputs: Any, inputs: Iterable[str]) -> dict[str, Tensor]:
    """A dict's tensors by their keys; one tensor as `output`; a tuple's as `output_0` and so on."""
    outputs = _plain(outputs)
    return _named(outputs if isinstance(outputs, dict) else {"output": outputs}, taken=inputs)


@contextmanager
def exporting(what: str) -> Iterator[None]:
    """Keep the exporters' logs off the terminal, and turn their failures into one line."""
    try:
        with quietly():
            yield
    except (AmcError, OSError):
        raise
    except Exception as error:  # the exporters have no one error type
        root: BaseException = error
        while root.__cause__ is not None:
            root = root.__cause__
        raise AmcError(f"cannot export {what}: {first_line(root)}") from error


class _Call(nn.Module):
    """Puts its arguments in the places that `inputs` have in `batch`."""

    def __init__(
        self, model: nn.Module, forward: Forward, batch: Batch, inputs: list[Tensor]
    ) -> None:
        super().__init__()
        self.model = model

        def call(model: nn.Module, tensors: tuple[Tensor, ...]) -> Any:
            given = dict(zip(map(id, inputs), tensors, strict=True))
            return forward(model, tree_map(lambda leaf: given.get(id(leaf), leaf), batch))

        self.call = call

    def forward(self, *inputs: Tensor) -> Any:
        outputs = _plain(self.call(self.model, inputs))
        if not tree_leaves(outputs):
            raise AmcError("cannot export the model: it returns no tensor")
        return outputs


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=torch.float32 if like.is_floating_point() else like.dtype)


def _plain(outputs: Any) -> Any:
    """Only tensors, in containers that load without the model's code. () where there are none."""
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, list | tuple) and not hasattr(outputs, "_fields"):
        return tuple(part for part in map(_plain, outputs) if tree_leaves(part))
    if not isinstance(outputs, Mapping):
        fields = getattr(outputs, "_fields", None) or getattr(outputs, "__dataclass_fields__", ())
        outputs = {name: getattr(outputs, name) for name in fields}
    parts = {str(key): _plain(part) for key, part in outputs.items()}
    return {key: part for key, part in parts.items() if tree_leaves(part)} or ()


def _named(tree: Mapping[Any, Any], taken: Iterable[str]) -> dict[str, Tensor]:
    named, taken = {}, set(taken)
    for path, leaf in tree_leaves_with_path(dict(tree)):
        if isinstance(leaf, Tensor):
            name = "_".join(re.findall(r"\w+", "".join(map(str, path)))) or "_"
            while name in taken or name in named:
                name += "_"
            named[name] = leaf
    return named
