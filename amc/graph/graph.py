"""The result of tracing: slice a model by it, and verify what was sliced."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from amc.errors import AmcError, first_line
from amc.graph.capture import UNKNOWN, Op, Value, capture
from amc.graph.channels import Group, Ids
from amc.graph.flow import Flow, Term
from amc.graph.groups import Partition, layer_name
from amc.graph.movement import bounds
from amc.graph.programs import Programs
from amc.graph.slicing import Mask, copy_with, cut, size
from amc.graph.unrun import run_own_forward

# Arguments that may change, because the shapes of the results show whether they are right.
_SIZES = {
    "end",
    "length",
    "normalized_shape",
    "shape",
    "size",
    "sizes",
    "split_size",
    "split_sizes",
}


@dataclass(frozen=True)
class Fault:
    """Where a sliced model first departs from the original."""

    op: Op | None
    """The original's operator, unless the model's own code raised an error between two."""
    module: str
    description: str
    untraced: bool = False
    """Whether it showed only when the model's own `forward` was really run."""


class ChannelGraph:
    """A model's prunable channels.

    Attributes:
        groups: the groups that can be pruned, in the order in which they are first produced.
        layers: every convolution and linear layer whose weight is a parameter, in running order.
        bundles: how many bundles there are. Each is in exactly one group.
        frozen: why a layer keeps some or all of its output channels, by its name.
        terms: the model's multiply-accumulates, in terms of bundles.
        unrun: the outermost modules with parameters that the adapter never runs, and the unread
            parameters of the modules that it does run.
    """

    def __init__(self, flow: Flow, found: Partition, programs: Programs) -> None:
        self.groups, self.layers, self.frozen = found.groups, found.layers, found.frozen
        self.bundles = sum(group.bundles.size for group in self.groups)
        self.terms = [Term(t.flops, [found.bundle[dim] for dim in t.dims]) for t in flow.terms]
        self._bundle = found.bundle
        self._dims, self._attributes, self._arguments = flow.dims, flow.attributes, flow.arguments
        unrun = (top for name, top in programs.unrun.items() if name in flow.parameters)
        self.unrun: list[str] = list(dict.fromkeys(unrun))
        self._programs, self._batch = programs.repeated, programs.batch
        self._runs_untraced = programs.runs_untraced

    @property
    def widths(self) -> list[tuple[int, ...]]:
        """The legal widths of each group."""
        return [group.widths for group in self.groups]

    @property
    def operators(self) -> list[Op]:
        """The operators of eval mode, in running order."""
        return self._programs[0][1].ops

    @property
    def is_plain(self) -> bool:
        """Whether version 0.3.0 listed the same operators, so that its hashes can match."""
        return not any(
            op.sealed or op.name in ("item", "cond") or any(UNKNOWN in y.shape for y in op.outputs)
            for op in self.operators
        )

    def signature(self) -> dict[str, str]:
        """Short hashes that change with the operators that run, and with what may be pruned."""
        parts = {
            "operators" if self.is_plain else "calls": [op.name for op in self.operators],
            "groups": [(group.name, *map(int, group.widths)) for group in self.groups],
        }
        return {key: hashlib.sha256(repr(x).encode()).hexdigest()[:8] for key, x in parts.items()}

    def dims_of(self, tensor: str | Value) -> list[Ids]:
        """The bundles along each dimension that can change length. A parameter goes by name."""
        return [self._bundle[dim].ravel() for dim in self._dims.get(tensor, []) if dim is not None]

    def slice(self, model: nn.Module, keep: Mask) -> nn.Module:
        """A copy of `model` with only the bundles marked in `keep`, in their original order."""
        kept = self._kept(keep)
        pruned = copy_with(model, lambda name, t: cut(t, self._dims.get(name, []), kept))
        modules = dict(pruned.named_modules())
        for (name, attribute), dims in self._attributes.items():
            state = vars(modules[name])
            old = state[attribute]
            olds = [old] if isinstance(old, int) else old
            new = [n if dim is None else size(dim, kept) for dim, n in zip(dims, olds, strict=True)]
            state[attribute] = new[0] if isinstance(old, int) else type(old)(new)
        return pruned

    def verify(self, model: nn.Module, pruned: nn.Module, keep: Mask) -> None:
        """Raise `AmcError` unless `pruned` is wired like `model` without the removed bundles."""
        for group in self.groups:
            counts = keep[group.bundles].sum(1)
            if (counts != counts[0]).any() or not counts[0]:
                raise AmcError(f"{group.name} must keep equally many channels in each of its parts")
        if fault := self.fault(pruned, keep):
            message = f"the pruned model is not wired like the original: {fault.description}"
            if self.fault(self.slice(model, keep), keep):
                culprits = self._culprits(model, keep, self.groups)
                names = dict.fromkeys(repr(layer_name(group.producer)) for group in culprits)
                message += f"; put {', '.join(names)} in the adapter's leave_alone"
            raise AmcError(message)

    def _culprits(self, model: nn.Module, keep: Mask, suspects: list[Group]) -> list[Group]:
        """Few groups that cure a fault by staying whole, given that all of `suspects` would.

        The module that fails is seldom the one to leave alone: what it reads is made elsewhere.
        """

        def whole(groups: list[Group]) -> Mask:
            mask = keep.copy()
            for group in groups:
                mask[group.bundles] = True
            return mask

        if len(suspects) < 2:
            return suspects
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        for half in first, second:
            if not self.fault(self.slice(model, whole(half)), whole(half)):
                return self._culprits(model, keep, half)
        first = self._culprits(model, whole(second), first)
        return first + self._culprits(model, whole(first), second)

    def fault(self, pruned: nn.Module, keep: Mask) -> Fault | None:
        """Trace `pruned`, and find the first operator that is not what `keep` implies.

        The rules tie channels so that the same operators on the right shapes move every channel to
        the same place. So this compares operators, their operands, shapes and other arguments.
        """
        kept = self._kept(keep)
        batch = self._batch
        if (parameter := next(pruned.parameters(), None)) is not None:
            batch = tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), batch)
        for forward, before in self._programs:
            after = capture(pruned, forward, batch, before.training)
            twins: dict[Value, Value] = {}
            for old, new in zip(before.ops, after.ops, strict=False):
                if not self._agree(old, new, kept, twins):
                    return Fault(old, old.module, f"{old} does not follow the new widths")
            if after.error is not None:
                cause = first_line(after.error)
                return Fault(None, after.failed_in, f"it fails with other widths ({cause})")
            outputs = [twins.get(value) for value in before.outputs if value in twins]
            if len(before.ops) != len(after.ops) or not set(outputs) <= set(after.outputs):
                return Fault(None, "", "it runs other operators with other widths")
        if self._runs_untraced and (failure := run_own_forward(pruned, batch)):
            return Fault(None, "", failure, untraced=True)
        return None

    def _agree(self, old: Op, new: Op, kept: Mask, twins: dict[Value, Value]) -> bool:
        if old.name != new.name:
            return False
        olds, news = old.inputs + old.outputs, new.inputs + new.outputs
        if len(olds) != len(news):
            return False
        for a, b in zip(olds, news, strict=True):
            if twins.setdefault(a, b) is not b or a.tensor != b.tensor:
                return False
            dims = self._dims.get(a.tensor or a) or [None] * len(a.shape)
            pairs = zip(dims, a.shape, strict=True)
            if b.shape != tuple(n if dim is None else size(dim, kept) for dim, n in pairs):
                return False
        expected, found = _settings(old), _settings(new)
        for name in expected:
            if (counted := self._arguments.get((old, name))) is not None:
                expected[name] = size(counted, kept)
        return repr(expected) == repr(found)  # as text, so that NaN equals NaN

    def _kept(self, keep: Mask) -> Mask:
        return np.append(keep, True)[self._bundle]  # FIXED indexes the last


def _settings(op: Op) -> dict[str, Any]:
    """The arguments that are neither tensors, sizes, nor to do with the device."""
    ignored = _SIZES | {"cudnn_enable", "cudnn_enabled", "device"}
    settings = {name: value for name, value in op.args.items() if name not in ignored}
    if op.name in ("slice", "narrow"):
        settings["start"] = bounds(op).start
    return tree_map(lambda leaf: None if isinstance(leaf, Value) else leaf, settings)
