"""Find a model's channel groups, and prove them on a shrunken copy."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from torch import nn

from amc.data import Forward
from amc.errors import AmcError, users_code
from amc.graph.bounds import MAX_CHANNELS
from amc.graph.capture import Op
from amc.graph.channels import FIXED
from amc.graph.flops import count_flops
from amc.graph.flow import Flow, Term, enclosing
from amc.graph.graph import ChannelGraph, Fault
from amc.graph.groups import Partition, layer_name, partition
from amc.graph.programs import Programs
from amc.graph.rules import rule_for
from amc.graph.slicing import Mask, copy_with
from amc.graph.unrun import freeze_by_size


def trace(
    model: nn.Module, forward: Forward, batch: Any, leave_alone: Sequence[str] = ()
) -> ChannelGraph:
    """Find which channels of `model` can be removed, and which must go together.

    Args:
        model: it is not changed.
        forward: calls the model on a batch.
        batch: two samples.
        leave_alone: names or globs of modules whose layers keep all their output channels.
    """
    protected = _matches(model, leave_alone)
    programs = Programs(model, forward, batch)
    doubts: Counter[Hashable] = Counter()
    fault, tried = None, None
    while True:
        flow = _follow(model, programs, doubts)
        _protect(flow, protected)
        _freeze_doubted(flow)
        if programs.nearby:
            freeze_by_size(flow, programs.nearby, programs.unseen)
        found = partition(flow)
        if _guess_again(flow, found):
            continue
        graph = ChannelGraph(flow, found, programs)
        if not graph.groups:
            break
        if (widest := max(graph.groups, key=lambda g: g.channels)).channels > MAX_CHANNELS:
            raise AmcError(
                f"{widest.name} has {widest.channels:,} channels, over the limit of "
                f"{MAX_CHANNELS:,}: put {layer_name(widest.producer)!r} in an adapter's leave_alone"
            )
        # A trace can take seconds, so repeat it only if the last doubt changed something.
        state = found.bundle.tobytes(), [g.widths for g in graph.groups], list(flow.attributes)
        if state != tried:
            keep = _probe(graph)
            fault, tried = graph.fault(graph.slice(model, keep), keep), state
        if fault is None:
            break
        if not (fault.untraced and programs.expose_more()):
            doubts[_suspect(flow, fault)] += 1
    if flow.uncounted:
        counted = sum(term.flops for term in graph.terms)
        with users_code("counting the model's FLOPs"):
            total = count_flops(copy_with(model, lambda _, tensor: tensor), forward, batch)
        graph.terms.append(Term(total - int(counted), []))
    return graph


def _follow(model: nn.Module, programs: Programs, doubts: Counter[Hashable]) -> Flow:
    """Carry channel ids through every operator of every trace. Only the first trace has a cost."""
    flow = Flow(model, programs.traces, doubts)
    for program, reason in programs.followed:
        for op in program.ops:
            unrun = (programs.unrun.get(value.tensor or "") for value in op.inputs)
            if top := next(filter(None, unrun), None):
                flow.freeze_all(op.inputs, f"{top}, which the adapter does not run, reads them")
            else:
                rule_for(op)(flow, op)
        if reason:
            flow.freeze_all(program.outputs, reason)
        flow.counting = False
    return flow


def _matches(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    # A layer whose weight is a bare parameter has no module, and goes by that weight's name.
    bare = [name for name, _ in model.named_parameters() if not name.endswith(".weight")]
    names = [name for name, _ in model.named_modules()]
    matched = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        found += [name for name in bare if name == pattern]
        if not found:
            raise AmcError(f"leave_alone: the model has no module that matches {pattern!r}")
        matched.update(found)
    return matched


def _operators_in(flow: Flow, modules: Iterable[str]) -> dict[str, list[Op]]:
    found: dict[str, list[Op]] = {module: [] for module in modules}
    for op in flow.ops:
        for module in found.keys() & enclosing(op.module):
            found[module].append(op)
    return found


def _protect(flow: Flow, modules: set[str]) -> None:
    own = [layer for name, layer in flow.layers.items() if modules.intersection(enclosing(name))]
    flow.freeze([layer.outputs for layer in own], "left alone")
    for inner in map(set, _operators_in(flow, modules).values()):
        made = (value for op in inner for value in op.outputs)
        leaving = (value for value in made if not inner.issuperset(flow.readers.get(value, [])))
        flow.freeze_all(leaving, "left alone")


def _freeze_doubted(flow: Flow) -> None:
    """Freeze around the operators, and the classes of module, that no reading could explain.

    One doubt about a class freezes what enters its modules, and a second, everything in them.
    """
    for op in flow.ops:
        if flow.doubts[op.site] >= flow.readings.get(op.site, 1):
            flow.freeze_all(op.inputs + op.outputs, f"{op} needs a fixed size")
    doubted = [name for name, module in flow.modules.items() if flow.doubts[_class_name(module)]]
    for name, inner in _operators_in(flow, doubted).items():
        module = flow.modules[name]
        made = {value for op in inner for value in op.outputs}
        entering = [v for op in inner for v in op.inputs if v not in made and not v.tensor]
        within = made if flow.doubts[_class_name(module)] > 1 else set()
        flow.freeze_all([*entering, *within], f"{type(module).__name__} needs a fixed size")


def _suspect(flow: Flow, fault: Fault) -> Hashable:
    """The narrowest thing not yet given up: the operator, its module, then that one's parents."""
    if (op := fault.op) and flow.doubts[op.site] < flow.readings.get(op.site, 1):
        return op.site
    name = fault.module
    while True:
        suspect = _class_name(flow.modules[name])
        # PyTorch's own classes are used all over a model, so their parents take the blame.
        if not name or (flow.doubts[suspect] < 2 and not suspect.startswith("torch.nn.")):
            return suspect
        name = name.rpartition(".")[0]


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def _guess_again(flow: Flow, found: Partition) -> bool:
    """Move on to the next reading wherever this one left nothing free."""
    futile = [
        site
        for site, dims in flow.guesses.items()
        if flow.doubts[site] + 1 < flow.readings[site]
        and all((found.bundle[dim] == FIXED).all() for dim in dims)
    ]
    flow.doubts.update(futile)
    return bool(futile)


def _probe(graph: ChannelGraph) -> Mask:
    """Shrink every group, to odd multiples of its step and unlike its neighbours.

    A size that is a literal, or is computed from the wrong group, then cannot be right by chance.
    """
    keep = np.zeros(graph.bundles, bool)
    for i, group in enumerate(graph.groups):
        step = np.gcd.reduce(group.widths[:-1])
        widths = [width for width in group.widths[:-1] if width // step % 2]
        width = widths[int((0.3 + 0.618 * i) % 1 * len(widths))]
        keep[group.bundles[:, : width // len(group.bundles)]] = True
    return keep
