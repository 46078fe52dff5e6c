"""Rules for the operators that compute: layers, norms, pooling, pointwise and attention."""

from dataclasses import replace
from math import prod
from typing import Literal

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm

from amc.graph.capture import Op, Value
from amc.graph.channels import Layer
from amc.graph.flow import Flow
from amc.graph.slicing import Dim


def layer(flow: Flow, op: Op) -> None:
    """A convolution, a transposed convolution or a linear layer."""
    x, weight, bias, y = op.args["input"], op.args["weight"], op.args["bias"], op.outputs[0]
    if len(weight.shape) < 2:
        return unknown(flow, op, f"{op} has a vector for a weight")
    kind: Literal["conv", "transposed", "linear"] = (
        "linear" if op.name == "linear" else "transposed" if "transpose" in op.name else "conv"
    )
    kernel, groups = weight.shape[2:], op.args.get("groups", 1)
    axis = len(x.shape) - len(kernel) - 1
    n_in, n_out = x.shape[axis], y.shape[axis]
    depthwise = 1 < groups == n_in
    dims, plain = flow[x], _is_plain(flow, op)
    flow.freeze([*dims[axis + 1 :], *flow[weight][2:]], f"{op} slides along them")

    inputs = dims[axis]
    if inputs is None:
        inputs = flow.fixed(n_in, f"{op} reads a tensor of fixed size")
    if plain and weight.tensor in flow.layers:
        flow.tie([flow.layers[weight.tensor].inputs, inputs], op)
        outputs = flow.layers[weight.tensor].outputs
    else:
        outputs = inputs.repeat(n_out // n_in) if depthwise else flow.fresh(n_out)
    rows, columns = (inputs, outputs) if kind == "transposed" else (outputs, inputs)
    if depthwise:
        flow.tie([rows, flow[weight][0]], op)
        flow.freeze(flow[weight][1:2], f"{op} multiplies channels")
        flow.bind(op, inputs, ["groups"] if plain else None)
        flow.arguments[op, "groups"] = inputs
    elif plain:
        grid = columns.reshape(groups, -1) if groups > 1 else columns
        flow[weight] = [rows, grid, *[None] * len(kernel)]
        flow.balance(inputs, groups, op)
        flow.balance(outputs, groups, op)
    else:
        reason = f"the weight of {op} is computed or shared"
        flow.freeze([inputs, outputs, *flow[weight]], reason)
    if bias is not None:
        flow.tie([outputs, *flow[bias]], op)
    flow[y] = [*dims[:axis], outputs, *[None] * len(kernel)]

    positions = prod((x if kind == "transposed" else y).shape) // weight.shape[0]
    scaling = [inputs] if depthwise else [inputs, outputs]
    flops = flow.work(positions * prod(weight.shape), [*dims[:axis], *scaling])
    if weight.tensor not in flow.parameters:
        return None
    owner = weight.tensor.rpartition(".")[0]
    flow.bind(op, inputs, ["in_channels", "in_features"], owner)
    flow.bind(op, outputs, ["out_channels", "out_features"], owner)
    if known := flow.layers.get(weight.tensor):
        flow.layers[weight.tensor] = replace(known, flops=known.flops + flops)
        return None
    plane = x.shape[axis + 1 :] if kernel else x.shape[1:-1]
    flow.layers[weight.tensor] = Layer(
        weight=weight.tensor,
        bias=bias.tensor if bias is not None and bias.tensor in flow.parameters else None,
        kind=kind,
        groups=groups,
        depthwise=depthwise,
        inputs=inputs,
        outputs=outputs,
        norm=_norm(flow, op) if plain and axis == 1 else None,
        flops=flops,
        size=(1, 1, *plane)[-2:],  # type: ignore[arg-type]
        stride=max(op.args.get("stride") or [1]),
        kernel=max(kernel, default=1),
    )


def _is_plain(flow: Flow, op: Op) -> bool:
    """Whether the weight is a parameter that serves this one layer and nothing else."""

    def use(other: Op) -> tuple[object, ...]:
        names = [getattr(other.args.get(key), "tensor", None) for key in ("weight", "bias")]
        return other.name, other.module, other.args.get("groups"), *names

    name = op.args["weight"].tensor
    if name in flow.parameters and name not in flow.plain:
        flow.plain[name] = all(use(other) == use(op) for other in flow.readers[name])
    return flow.plain.get(name, False)


def _norm(flow: Flow, op: Op) -> str | None:
    """The batch-norm module that pairs off with this layer in all their calls."""
    outputs = [call.outputs[0] for call in flow.readers[op.args["weight"].tensor]]
    readers = [reader for y in outputs for reader in flow.readers.get(y, [])]
    if len(readers) != len(outputs) or {r.name for r in readers} != {"batch_norm"}:
        return None
    if not flow.outputs.isdisjoint(outputs):
        return None
    name, mean = readers[0].module, readers[0].args["running_mean"]
    if not isinstance(flow.modules[name], _BatchNorm) or mean is None:
        return None
    return name if set(flow.readers.get(mean.tensor, [])) == set(readers) else None


def channelwise(flow: Flow, op: Op) -> None:
    """Batch, instance and group norm, and PReLU: vectors of parameters along dimension 1."""
    x, *vectors = op.inputs
    dims = flow[x]
    flow[op.outputs[0]] = dims
    vectors = [vector for vector in vectors if prod(vector.shape) > 1]
    if len(dims) < 2:
        return
    channels = flow.tie([dims[1], *(flow[vector][0] for vector in vectors)], op)
    flow.bind(op, channels, ["num_features", "num_channels", "num_parameters"])
    if op.name != "prelu":
        flow.freeze(dims[2:], f"{op} takes statistics along them")
    groups = op.args.get("num_groups", 1)
    if groups == x.shape[1] and channels is not None and flow.bind(op, channels, ["num_groups"]):
        flow.arguments[op, "num_groups"] = channels
    else:
        flow.balance(channels, groups, op)


def layer_norm(flow: Flow, op: Op) -> None:
    """Layer norm and RMS norm."""
    pointwise(flow, op)
    shape = op.args["normalized_shape"]
    dims = flow[op.outputs[0]][-len(shape) :]
    if not flow.bind_sequence(op, dims, shape):
        for dim in dims:
            flow.bind(op, dim)


def pointwise(flow: Flow, op: Op) -> None:
    """Operands that are broadcast against each other."""
    for y in op.outputs:
        flow[y] = _broadcast(flow, op, op.inputs, y.shape, skip=0)


def _broadcast(
    flow: Flow, op: Op, operands: list[Value], shape: tuple[int, ...], skip: int
) -> list[Dim]:
    """Tie the operands' dimensions from the right, except the last `skip`."""
    return [
        flow.tie([flow[x][i] for x in operands if len(x.shape) >= -i and x.shape[i] > 1], op)
        for i in range(-len(shape), -skip)
    ]


def spatial(flow: Flow, op: Op) -> None:
    """Pooling and resizing, which treat each channel alike."""
    dims = flow[op.inputs[0]]
    lead = len(dims) - int(next(filter(str.isdigit, op.name)))  # the 2 of max_pool2d
    flow.freeze(dims[lead:], f"{op} slides along them")
    for indices in op.inputs[1:]:  # of an unpooling
        flow.freeze(flow[indices][lead:], f"{op} slides along them")
        dims = [flow.tie(pair, op) for pair in zip(dims, flow[indices], strict=True)]
    for y in op.outputs:
        flow[y] = [*dims[:lead], *[None] * (len(dims) - lead)]


def resample(flow: Flow, op: Op) -> None:
    """`grid_sample`, which reads every channel at the same places."""
    x, grid = op.args["input"], op.args["grid"]
    samples, channels, *plane = flow[x]
    flow.freeze([samples, *plane, *flow[grid]], f"{op} uses them as coordinates")
    flow[op.outputs[0]] = [None, channels, *[None] * len(plane)]


def reduce(flow: Flow, op: Op) -> None:
    """A reduction. Over channels, only the statistics of a hand-written norm may change."""
    dims = flow[op.inputs[0]]
    if len(op.inputs) > 1 or not dims:  # max(a, b)
        return pointwise(flow, op)
    over = op.args.get("dim")
    axes = {int(a) % len(dims) for a in np.ravel([] if over is None else over)} or range(len(dims))
    keepdim = op.args.get("keepdim", False)
    if not (keepdim and op.name in ("mean", "var", "std", "var_mean", "std_mean")):
        flow.freeze([dims[a] for a in axes], f"{op} reduces over them")
    for y in op.outputs:
        flow[y] = [None if a in axes else d for a, d in enumerate(dims) if keepdim or a not in axes]


def along(flow: Flow, op: Op) -> None:
    """An operator that mixes or picks indices along some dimensions and leaves the others."""
    dims = flow[op.inputs[0]]
    axes = np.ravel(op.args["dims" if "dims" in op.args else "dim"]).tolist()
    for axis in axes or range(len(dims)):
        flow.freeze([dims[axis]] if dims else [], f"{op} works along them")
        dims[axis : axis + 1 or None] = [None] * bool(dims)
    flow.freeze_all(op.inputs[1:], f"{op} uses them as indices")
    for y in op.outputs:
        flow[y] = dims


def matmul(flow: Flow, op: Op) -> None:
    """A product of two activations. No weight could make up for a term missing from its sums."""
    a, b = list(op.args.values())[:2]
    y = op.outputs[0]
    if min(len(a.shape), len(b.shape)) < 2:
        return unknown(flow, op)
    flow.freeze([flow[a][-1], flow[b][-2]], f"{op} sums over them")
    flow[y] = [*_broadcast(flow, op, [a, b], y.shape, skip=2), flow[a][-2], flow[b][-1]]
    flow.work(prod(y.shape) * a.shape[-1], flow[y])


def attention(flow: Flow, op: Op) -> None:
    """Fused attention: whole heads can go."""
    q, k, v, y = op.args["query"], op.args["key"], op.args["value"], op.outputs[0]
    if op.args.get("enable_gqa"):
        return unknown(flow, op)
    flow.freeze([dim for x in op.inputs for dim in flow[x][-2:]], f"{op} works along them")
    flow[y] = [*_broadcast(flow, op, op.inputs, y.shape, skip=2), None, None]
    flow.work(prod(y.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1]), flow[y])


def unknown(flow: Flow, op: Op, reason: str = "") -> None:
    """An operator without a rule: its inputs keep their shapes, so its outputs do too."""
    flow.freeze_all(op.inputs, reason or f"no rule for {op}")
    flow.uncounted |= flow.counting
