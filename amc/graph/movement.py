"""Rules for the operators that only move data.

A trace shows `view(2, 64, -1)` whether the 64 is a literal, an attribute or computed from a shape.
Each rule assumes the best; where a shrunken model proves that wrong, it takes its next reading.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import gcd, prod

import numpy as np

from amc.graph.capture import Op
from amc.graph.channels import Ids
from amc.graph.flow import Flow
from amc.graph.slicing import Dim


def reshape(flow: Flow, op: Op) -> None:
    """Views, flattening and squeezing."""
    x, y = op.inputs[0], op.outputs[0]
    old = flow[x]
    new: list[Dim] = [None] * len(y.shape)
    asked = next((list(op.args[k]) for k in ("size", "shape", "sizes") if k in op.args), [])
    start = 1
    if op.name == "unflatten":
        start = op.args["dim"] % len(old)
        asked = [0] * start + asked
    inferred = asked.index(-1) if -1 in asked else None
    for sources, targets in _blocks(x.shape, y.shape):
        # A block has one dimension that can shrink: two would not shrink independently.
        source = max(sources, key=lambda a: 0 if old[a] is None else x.shape[a])
        flow.freeze([old[a] for a in sources if a != source], f"{op} merges them with others")
        if (ids := old[source]) is None:
            continue
        if len(sources) > 1 or len(targets) > 1:
            spread = ids.reshape([-1 if a == source else 1 for a in sources])
            grid = np.broadcast_to(spread, [x.shape[a] for a in sources])
            grid = grid.reshape([y.shape[a] for a in targets])
            axis, ids = _factor(flow, op, grid, [a == inferred for a in targets])
            targets = [targets[axis]]
        new[targets[0]] = ids
        if asked and targets[0] != inferred:
            flow.bind(op, ids)
    flow[y] = new
    if sizes := asked[start:]:  # view(n, *self.shape), or nn.Unflatten
        dims = [None if n == -1 else dim for dim, n in zip(new[start:], sizes, strict=False)]
        flow.bind_sequence(op, dims, sizes)


def _blocks(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements."""
    left, right = ([a for a, n in enumerate(shape) if n > 1] for shape in (old, new))
    while left:
        sources, targets = [left.pop(0)], [right.pop(0)]
        while excess := prod(old[a] for a in sources) - prod(new[a] for a in targets):
            if excess > 0:
                targets.append(right.pop(0))
            else:
                sources.append(left.pop(0))
        yield sources, targets


def _factor(flow: Flow, op: Op, grid: Ids, inferred: list[bool]) -> tuple[int, Ids]:
    """Choose the one axis of `grid` that shrinks, and tie its channels along the others."""

    def rows(axis: int) -> Ids:
        return np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])

    for axis in range(grid.ndim):
        if (rows(axis) == rows(axis)[0]).all():
            return axis, rows(axis)[0]
    order = sorted(range(grid.ndim), key=lambda a: (inferred[a], grid.shape[a], a), reverse=True)
    axis = order[flow.reading(op, grid.ndim)]
    flow.guesses.setdefault(op.site, []).append(grid.ravel())
    return axis, _tie_rows(flow, op, rows(axis))


def _tie_rows(flow: Flow, op: Op, rows: Ids) -> Ids:
    flow.tie([rows.ravel(), np.tile(rows[0], len(rows))], op)
    return rows[0]


def permute(flow: Flow, op: Op) -> None:
    """Any reordering of dimensions."""
    dims = flow[op.inputs[0]]
    # NumPy does the bookkeeping: axis a of this probe has length a + 1.
    probe = np.broadcast_to(0, range(1, len(dims) + 1))  # type: ignore[call-overload]
    how = list(op.args.values())[1:]
    if op.name in ("permute", "t", "numpy_T"):
        probe = probe.transpose(*how)
    elif op.name in ("movedim", "moveaxis"):
        probe = np.moveaxis(probe, *how)
    else:
        probe = probe.swapaxes(*(how or (-1, -2)))
    flow[op.outputs[0]] = [dims[n - 1] for n in probe.shape]


def concatenate(flow: Flow, op: Op) -> None:
    """`cat` and `stack`."""
    y = op.outputs[0]
    axis = op.args["dim"] % len(y.shape)
    pieces = [x for x in op.args["tensors"] if prod(x.shape)]
    columns = [list(column) for column in zip(*(flow[x] for x in pieces), strict=True)]
    if op.name == "stack":
        columns.insert(axis, [None])
    dims = [None if a == axis else flow.tie(column, op) for a, column in enumerate(columns)]
    if any(dim is not None for dim in columns[axis]):
        reason = f"{op} brings in channels of fixed size"
        dims[axis] = np.concatenate(
            [
                flow.fixed(x.shape[axis], reason) if dim is None else dim
                for x, dim in zip(pieces, columns[axis], strict=True)
            ]
        )
    flow[y] = dims


def split(flow: Flow, op: Op) -> None:
    """`chunk` and `split`. Pieces stay in proportion, unless attributes give their sizes."""
    dims, axis = flow[op.inputs[0]], op.args["dim"]
    whole, sizes = dims[axis], [y.shape[axis] for y in op.outputs]
    pieces: list[Dim] = [None] * len(sizes)
    if whole is not None:
        pieces = [whole[a:b] for a, b in pairwise(accumulate(sizes, initial=0))]
        bound = False
        if op.name != "chunk":
            flow.bind(op, whole)
        if "split_size" in op.args:
            flow.bind(op, pieces[0])
        elif "split_sizes" in op.args and flow.reading(op, 2) == 0:
            bound = flow.bind_sequence(op, pieces, sizes) or _bind_each(flow, op, pieces)
        if not bound:
            flow.balance(whole, len(whole) // gcd(*sizes), op)
    for y, piece in zip(op.outputs, pieces, strict=True):
        dims[axis] = piece
        flow[y] = dims


def _bind_each(flow: Flow, op: Op, dims: list[Dim]) -> bool:
    return sum(flow.bind(op, dim) for dim in dims) == len(dims)


def bounds(op: Op) -> range:
    """The indices that a `slice` or `narrow` takes."""
    indices = range(op.inputs[0].shape[op.args["dim"]])
    if op.name == "narrow":
        return indices[op.args["start"] :][: op.args["length"]]
    return indices[op.args["start"] : op.args["end"] : op.args["step"]]


def take(flow: Flow, op: Op) -> None:
    """A slice, whose bounds are attributes or fractions of the size, or else literals."""
    dims, axis = flow[op.inputs[0]], op.args["dim"]
    if (whole := dims[axis]) is not None:
        taken = bounds(op)
        cuts = [cut for cut in (taken.start, taken.stop) if 0 < cut < len(whole)]
        dims[axis] = whole[taken.start : taken.stop : taken.step]
        flow.arguments[op, "start"] = whole[: taken.start]
        literal = f"{op} has a fixed bound"
        if taken.step > 1:
            rows = whole[: len(whole) // taken.step * taken.step].reshape(-1, taken.step)
            _tie_rows(flow, op, rows.T)
            flow.freeze([whole[rows.size :]], literal)
            if taken.start < taken.step:
                del flow.arguments[op, "start"]
        elif flow.reading(op, 2) == 0:
            flow.bind(op, whole)
            if not _bind_each(flow, op, [whole[:cut] for cut in cuts]):
                flow.balance(whole, len(whole) // gcd(len(whole), *cuts), op)
            flow.guesses.setdefault(op.site, []).append(whole)
        else:
            for bound in (op.args["start"], op.args.get("end", taken.stop)):
                if bound and bound < len(whole):
                    flow.freeze([whole[:bound] if bound > 0 else whole[bound:]], literal)
    flow[op.outputs[0]] = dims


def select(flow: Flow, op: Op) -> None:
    """`select` and `unbind`, which drop a dimension."""
    dims = flow[op.inputs[0]]
    dim, index = dims.pop(op.args["dim"]), op.args.get("index")
    if dim is not None and index is not None and flow.reading(op, 2) == 0:
        dim = dim[: index + 1] if index >= 0 else dim[index:]
    flow.freeze([dim], f"{op} picks them by number")
    for y in op.outputs:
        flow[y] = dims


def pad(flow: Flow, op: Op) -> None:
    """Padding. Constant channels that are added stay, and so does whatever they are tied to."""
    dims, amounts = flow[op.inputs[0]], op.args["pad"]
    for i, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), start=1):
        if (dim := dims[-i]) is None or before == after == 0:
            continue
        reason = f"{op} adds a fixed number of channels"
        if op.args.get("mode", "constant") == "constant" and min(before, after) >= 0:
            dims[-i] = np.concatenate([flow.fixed(before, reason), dim, flow.fixed(after, reason)])
        else:
            flow.freeze([dim], reason)
            dims[-i] = None
    flow[op.outputs[0]] = dims


def expand(flow: Flow, op: Op) -> None:
    """`expand` and `repeat`, and new tensors, whose sizes may be computed from channels."""
    y = op.outputs[0]
    sources = op.inputs[:1] if op.name in ("expand", "broadcast_to", "repeat", "tile") else []
    dims = [flow.open(n) for n in y.shape]
    for x in sources:
        for i, dim in enumerate(flow[x], start=-len(x.shape)):
            if x.shape[i] > 1:
                times = y.shape[i] // x.shape[i]
                dims[i] = dim if dim is None or times == 1 else np.tile(dim, times)
    if op.name != "repeat":
        for dim in dims:
            flow.bind(op, dim)
    flow[y] = dims


def repeat_interleave(flow: Flow, op: Op) -> None:
    """Each index several times in a row."""
    dims, axis = flow[op.inputs[0]], op.args.get("dim")
    if axis is None or len(op.inputs) > 1:
        return flow.freeze_all(op.inputs, f"no rule for {op}")
    if (dim := dims[axis]) is not None:
        dims[axis] = dim.repeat(op.args["repeats"])
    flow[op.outputs[0]] = dims


def rearrange(flow: Flow, op: Op) -> None:
    """Pixel shuffles, the channel shuffle and GLU, which tie channels by position."""
    dims, factor = flow[op.inputs[0]], list(op.args.values())[1]
    axis = {"glu": factor, "channel_shuffle": 1}.get(op.name, -3)
    if op.name.startswith("pixel"):
        flow.freeze(dims[-2:], f"{op} works along them")
        dims[-2:] = None, None
    if (dim := dims[axis]) is not None:
        if op.name == "pixel_shuffle":
            dims[axis] = _tie_rows(flow, op, dim.reshape(-1, factor**2).T)
        elif op.name == "pixel_unshuffle":
            dims[axis] = dim.repeat(factor**2)
        elif op.name == "glu":
            dims[axis] = _tie_rows(flow, op, dim.reshape(2, -1))
        else:
            dims[axis] = _tie_rows(flow, op, dim.reshape(factor, -1)).repeat(factor)
    flow[op.outputs[0]] = dims
