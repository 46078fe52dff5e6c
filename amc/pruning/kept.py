"""The bundles that stay, and the same as a manifest lists them: channel numbers by group."""

import numpy as np

from amc.errors import AmcError
from amc.graph import ChannelGraph
from amc.pruning.refit import Mask

Kept = dict[str, list[int]]


def channels_of(graph: ChannelGraph, keep: Mask) -> Kept:
    return {
        group.name: np.flatnonzero(
            keep[group.producer.outputs] & np.isin(group.producer.outputs, group.bundles)
        ).tolist()
        for group in graph.groups
    }


def mask_of(graph: ChannelGraph, kept: Kept) -> Mask:
    if strangers := kept.keys() - {group.name for group in graph.groups}:
        raise AmcError(
            f"the run pruned {min(strangers)}, which is now left whole: "
            "give the adapter as it was then, with the same leave_alone"
        )
    keep = np.ones(graph.bundles + 1, bool)
    for group in graph.groups:
        if group.name in kept:
            keep[group.bundles] = False
            keep[group.producer.outputs[kept[group.name]]] = True
    return keep


def compose(first: ChannelGraph, kept: Kept, second: ChannelGraph, kept_again: Kept) -> Kept:
    """What two prunings leave, in the first's terms. `second` is the graph of the first's result."""
    keep, again = mask_of(first, kept), mask_of(second, kept_again)
    layers, left = {layer.weight: layer for layer in second.layers}, keep.copy()
    for producer in (group.producer for group in first.groups):
        survivors = producer.outputs[keep[producer.outputs]]
        left[survivors[~again[layers[producer.weight].outputs]]] = False
    left[-1] = True
    return channels_of(first, left)
