"""The kinds of work that take time, and how much of each a model does at any widths.

FLOPs are only one: memory traffic, group convolution, element-wise operators and the number of
operators all count (Ma et al., ShuffleNet V2, 2018).
"""

import hashlib
from collections.abc import Iterable
from math import prod

from amc.cost.model import Cost, Polynomial
from amc.graph import ChannelGraph, Layer, layers, movement
from amc.graph.capture import Op, Value
from amc.graph.flow import Term
from amc.graph.rules import rule_for

TYPICAL_RATES = {
    # A multiply-accumulate of any kind, and what each kind of layer adds to that.
    "flops": 0.012,
    "pointwise": 0.009,
    "spatial": 0.007,
    "grouped": 0.02,
    "depthwise": 0.07,
    # A number that is read or written.
    "activations": 0.03,
    "depthwise inputs": 0.15,
    "weights": 0.2,
    "element-wise": 0.1,
    "fusable": 0.003,
    # A call.
    "operators": 500.0,
}
"""Nanoseconds for a unit of each kind of work on one core: where a fit starts."""
ONCE_A_BATCH = ("weights", "operators")
"""The other kinds are counted for one sample."""

_TRAFFIC = ("activations", "depthwise inputs", "weights", "element-wise")
_FUSABLE = {"batch_norm", "clamp", "hardtanh", "relu", "relu6"}
_VIEWS = (movement.reshape, movement.split, movement.select, movement.expand)


def work(graph: ChannelGraph) -> dict[str, list[Term]]:
    """How much of each kind of work the model does in eval mode."""
    found: dict[str, list[Term]] = {kind: [] for kind in TYPICAL_RATES}
    found["flops"] += graph.terms
    found["operators"].append(Term(1, []))  # the call of the model itself
    for layer in graph.layers:
        dims = [layer.inputs] if layer.depthwise else [layer.inputs, layer.outputs]
        found[_layer_kind(layer)].append(Term(layer.flops, dims))
    for op in graph.operators:
        if not op.outputs or rule_for(op) in _VIEWS or "dropout" in op.name:
            continue
        found["operators"].append(Term(1, []))
        for value in op.inputs + op.outputs:
            numbers = abs(prod(value.shape)) / (1 if value.tensor else 2)  # two were traced
            dims = graph.dims_of(value.tensor or value)
            found[_traffic_kind(op, value)].append(Term(numbers, dims))
    return found


def total(graph: ChannelGraph, terms: Iterable[Term]) -> Cost:
    """The sum of `terms`, with like ones merged, which makes it several times as quick."""
    merged: dict[tuple[bytes, ...], Term] = {}
    for term in terms:
        key = tuple(sorted(dim.tobytes() for dim in term.dims))
        before = merged[key].flops if key in merged else 0
        merged[key] = Term(before + term.flops, term.dims)
    return Polynomial(graph, list(merged.values()))


def traffic_cost(graph: ChannelGraph) -> Cost:
    """Numbers read and written for a sample, with batch norms and ReLUs fused into their layers."""
    found = work(graph)
    return total(graph, (term for kind in _TRAFFIC for term in found[kind]))


def fingerprint(graph: ChannelGraph) -> str:
    """A hash of the operators and their shapes. It covers the input size, but not the weights."""
    shapes = [(op.name, [v.shape for v in op.inputs + op.outputs]) for op in graph.operators]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def _layer_kind(layer: Layer) -> str:
    if layer.groups > 1:
        return "depthwise" if layer.depthwise else "grouped"
    return "spatial" if layer.kernel > 1 else "pointwise"


def _traffic_kind(op: Op, value: Value) -> str:
    if op.name in _FUSABLE:
        return "fusable"
    if value.tensor:
        return "weights"
    if rule_for(op) is not layers.layer:
        return "element-wise"
    depthwise = op.args.get("groups", 1) > 1 and op.args["weight"].shape[1] == 1
    return "depthwise inputs" if depthwise and value in op.inputs else "activations"
