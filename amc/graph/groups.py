"""From facts about single channels to bundles and groups."""

from dataclasses import dataclass, replace
from math import gcd

import numpy as np

from amc.graph.channels import FIXED, Group, Ids, Layer
from amc.graph.flow import Flow
from amc.graph.slicing import Mask


@dataclass(frozen=True)
class Partition:
    """The bundles and groups that a flow allows."""

    bundle: Ids
    """The bundle of each of the flow's ids, or `FIXED`."""
    layers: list[Layer]
    groups: list[Group]
    frozen: dict[str, str]


def layer_name(layer: Layer) -> str:
    """The module's name, or the weight's where it is not simply called `weight`."""
    return layer.weight.removesuffix(".weight")


def partition(flow: Flow) -> Partition:
    """Merge tied ids into bundles, and bundles that occur in the same places into groups."""
    root = _components(flow.count, flow.ties)
    pool = _Pool(flow, root)
    families = pool.families()

    number = np.full(flow.count, FIXED)
    count = 0
    for parts in families:
        number[parts.ravel()] = np.arange(count, count + parts.size)
        count += parts.size
    bundle = number[root]
    layers = [
        replace(layer, inputs=bundle[layer.inputs], outputs=bundle[layer.outputs])
        for layer in flow.layers.values()
    ]
    groups = []
    for parts in families:
        producer = layers[pool.producer[parts].min()]
        own = np.isin(producer.outputs, number[parts])
        alone = (own | (producer.outputs == FIXED)).all()
        name = layer_name(producer) + ("" if alone else f":{own.argmax()}")
        channels = int(own.sum())
        widths = _widths(parts, channels, pool.fewest(parts))
        groups.append(Group(name, number[parts], widths, channels, producer))
    frozen = {
        layer_name(layer): pool.reasons[why[why >= 0].min()]
        for layer in flow.layers.values()
        if ((why := pool.why[root[layer.outputs]]) >= 0).any()
    }
    return Partition(bundle, layers, groups, frozen)


class _Pool:
    """The bundles that are still free, each known by its lowest id."""

    def __init__(self, flow: Flow, root: Ids) -> None:
        self.why = np.full(flow.count, -1)
        self.reasons: list[str] = []
        for ids, reason in flow.frozen:
            self.freeze(root[ids], reason)

        # A depthwise layer only passes its channels on; what only training runs has no statistics.
        self.producer = np.full(flow.count, len(flow.layers))
        read = np.zeros(flow.count, bool)
        for i, layer in reversed(list(enumerate(flow.layers.values()))):
            if layer.flops and not layer.depthwise:
                self.producer[root[layer.outputs]] = i
                read[root[layer.inputs]] = True
        self.freeze(np.flatnonzero(self.producer == len(flow.layers)), "used only in training")
        self.freeze(np.flatnonzero(~read), "no layer reads them in eval mode")

        self.balanced = [(root[rows], reason) for rows, reason in flow.balanced]
        dims = [dim for dims in (*flow.dims.values(), *flow.attributes.values()) for dim in dims]
        distinct = {id(dim): dim for dim in (*dims, *flow.arguments.values()) if dim is not None}
        places = [root[dim] for dim in distinct.values()]
        places = list({place.tobytes(): place for place in places if place.ndim == 1}.values())
        sizes = [place for place in places if self.free(place).any()]
        self.starting: dict[int, list[Ids]] = {}
        """The dimensions that can shrink, by their first bundle."""
        for place in sizes:
            self.starting.setdefault(int(place[0]), []).append(place)
        places = sizes + [row for rows, _ in self.balanced for row in rows]
        # Bundles that occur equally often in every place get the same sum of random numbers.
        self.signature = np.zeros(flow.count, np.int64)
        marks = np.random.default_rng(0).integers(2**62, size=len(places))
        for place, mark in zip(places, marks, strict=True):
            np.add.at(self.signature, place, mark)

    def free(self, roots: Ids) -> Mask:
        return self.why[roots] < 0

    def freeze(self, roots: Ids, reason: str) -> None:
        self.why[roots[self.free(roots)]] = len(self.reasons)
        self.reasons.append(reason)

    def families(self) -> list[Ids]:
        """Each group as (parts, bundles a part), after freezing what fits in no group."""
        while True:
            self._level()
            roots = np.flatnonzero(self.why < 0)
            _, kinds = np.unique(self.signature[roots], return_inverse=True)
            kind = np.full(len(self.why), -1)
            kind[roots] = kinds
            family, reasons = self._link(kind)
            found, settled = [], True
            by_kind = _positions(kinds)
            for head, related in _positions(family).items():
                members = [roots[by_kind[k]] for k in related]
                members.sort(key=lambda member: member[0])
                parts = np.concatenate(members).reshape(-1, gcd(*map(len, members)))
                if parts.shape[1] > self.fewest(parts):
                    found.append(parts)
                    continue
                # Often a few bundles straddle a boundary, and the rest divide well without them.
                settled = False
                fewest = min(map(len, members))
                odd = [member for member in members if len(member) == fewest]
                self.freeze(
                    np.concatenate(odd), reasons.get(head, "too few channels to choose from")
                )
            if settled:
                return sorted(found, key=lambda parts: (self.producer[parts].min(), parts.min()))

    def fewest(self, parts: Ids) -> int:
        """How many a part must keep so that no dimension shrinks to 1, where it would broadcast."""
        members = set(parts.ravel().tolist())
        places = (place for first in members for place in self.starting.get(first, []))
        lone = (place for place in places if len(place) == parts.shape[1])
        return 2 if any(members.issuperset(place.tolist()) for place in lone) else 1

    def _level(self) -> None:
        """Freeze until the parts of each balanced dimension have equally many free channels."""
        uneven = True
        while uneven:
            uneven = False
            for rows, reason in self.balanced:
                free = self.free(rows)
                extra = free & (free.cumsum(1) > free.sum(1).min())
                if extra.any():
                    self.freeze(rows[extra], reason)
                    uneven = True

    def _link(self, kind: Ids) -> tuple[Ids, dict[int, str]]:
        """Join the kinds of bundle that must keep the same fraction for parts to stay equal."""
        links = []
        for rows, reason in self.balanced:
            kinds, index = np.unique(kind[rows], return_inverse=True)
            counts = np.stack([np.bincount(row, minlength=len(kinds)) for row in index])
            uneven = kinds[(counts != counts[0]).any(0)]
            if len(uneven):
                links.append((uneven, reason))
        family = _components(kind.max(initial=-1) + 1, [(k[1:], k[:-1]) for k, _ in links])
        return family, {family[kinds[0]]: reason for kinds, reason in links}


def _positions(labels: Ids) -> dict[int, Ids]:
    """Where each label occurs, in ascending order of both."""
    order = labels.argsort(kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts)[1:], strict=True))


def _widths(parts: Ids, channels: int, fewest: int) -> tuple[int, ...]:
    """Steps of 8 channels, or of the largest power of two that leaves 8 choices."""
    size = parts.shape[1]
    unit = channels // size
    strides = (step // gcd(step, unit) for step in (8, 4, 2))
    stride = next((stride for stride in strides if size // stride >= 8), 1)
    return tuple(len(parts) * n for n in (*range(max(stride, fewest), size, stride), size))


def _components(count: int, ties: list[tuple[Ids, Ids]]) -> Ids:
    """Union-find on whole arrays: the lowest id that each id is tied to."""
    root = np.arange(count)
    if not ties:
        return root
    left, right = (np.concatenate(side) for side in zip(*ties, strict=True))
    while ((a := root[left]) != (b := root[right])).any():
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        while ((above := root[root]) != root).any():
            root = above
    return root
