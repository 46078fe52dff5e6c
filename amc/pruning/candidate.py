"""A model that a policy gives, and which of the original's channels it still has."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from amc.envs.problem import Policy
from amc.errors import AmcError
from amc.graph import ChannelGraph
from amc.graph.slicing import Mask
from amc.model.traced import TracedModel

Kept = dict[str, list[int]]
"""The numbers of the channels that stay, by group, as a manifest lists them."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """Its layers are matched to the original's by name, so it may lack some and have others."""

    model: nn.Module
    policy: Policy
    keep: Mask
    """Which bundles stay. One more entry at the end, always true, answers for `FIXED`."""

    @classmethod
    def whole(cls, model: nn.Module, graph: ChannelGraph) -> "Candidate":
        """The model before any cut."""
        return cls(model, np.zeros(0, np.int64), np.ones(graph.bundles + 1, bool))

    def verify(self, original: TracedModel) -> None:
        """Raise unless its channels are wired like the original's. Where another cut has replaced
        layers, what can be verified is the slicing that came before."""
        graph, model, keep = original.graph, self.model, self.keep[:-1]
        if {layer.weight for layer in graph.layers} - model.state_dict().keys():
            model = graph.slice(original.module, keep)
        graph.verify(original.module, model, keep)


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
    """What two prunings leave, in the first's terms. `second` traces the first's result."""
    keep, again = mask_of(first, kept), mask_of(second, kept_again)
    layers, left = {layer.weight: layer for layer in second.layers}, keep.copy()
    for producer in (group.producer for group in first.groups):
        survivors = producer.outputs[keep[producer.outputs]]
        left[survivors[~again[layers[producer.weight].outputs]]] = False
    left[-1] = True
    return channels_of(first, left)
