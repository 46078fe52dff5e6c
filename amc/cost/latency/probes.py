"""The few pruned models that are timed."""

from itertools import pairwise

import numpy as np
from torch import nn

from amc.graph import ChannelGraph, Group

Widths = tuple[int, ...]

STEPS = (16, 8, 4, 1)
"""The alignments that are told apart, in channels. The first is taken to be fast everywhere."""
ORIGINAL, NARROW = "original", "narrow"


def aligned(group: Group, step: int) -> Widths:
    """The legal widths that are multiples of `step` channels, and the full one."""
    return (*(w for w in group.widths[:-1] if _is_multiple(group, w, step)), group.widths[-1])


def step_name(step: int) -> str:
    return f"step{step}"


def design(graph: ChannelGraph) -> dict[str, Widths]:
    """The widths of each probe. In a small model some may be the same."""
    groups = graph.groups
    depth = np.linspace(0, 1, len(groups))
    # Early layers mostly move activations, and late ones weights. Thinning every other group halves
    # the FLOPs, but not the traffic.
    fractions = {
        ORIGINAL: np.ones(len(groups)),
        "thin-early": 0.2 + 0.8 * depth,
        "thin-late": 1 - 0.8 * depth,
        "thin-alternate": np.where(np.arange(len(groups)) % 2, 1, 0.4),
    }
    probes = {name: tuple(map(_nearest, groups, kept)) for name, kept in fractions.items()}
    # A few channels fewer show most in a narrow model.
    probes[NARROW] = narrow = tuple(map(_narrow, groups))
    for coarse, step in pairwise(STEPS):
        finer = [set(aligned(group, step)) - set(aligned(group, coarse)) for group in groups]
        probes[step_name(step)] = tuple(
            max((w for w in widths if w < base), default=base)
            for widths, base in zip(finer, narrow, strict=True)
        )
    return probes


def distinct(probes: dict[str, Widths]) -> dict[str, Widths]:
    """The probes that need timing: the first of each shape."""
    names = {widths: name for name, widths in reversed(probes.items())}
    return {name: widths for name, widths in probes.items() if names[widths] == name}


def build(graph: ChannelGraph, model: nn.Module, widths: Widths) -> nn.Module:
    """`model` at these widths. Which channels it keeps makes no difference to its speed."""
    keep = np.zeros(graph.bundles, bool)
    for group, width in zip(graph.groups, widths, strict=True):
        keep[group.bundles[:, : width // len(group.bundles)]] = True
    return graph.slice(model, keep)


def _is_multiple(group: Group, width: int, step: int) -> bool:
    """Each part of a grouped convolution or a chunk is laid out alone, if it fills a block."""
    parts = len(group.bundles)
    block = step * parts if group.channels >= step * parts else step
    return group.channels * width % (block * group.widths[-1]) == 0 or step == 1


def _nearest(group: Group, fraction: float) -> int:
    return min(aligned(group, STEPS[0]), key=lambda w: abs(w - fraction * group.widths[-1]))


def _narrow(group: Group) -> int:
    """Two of the largest steps, or one, or else the whole of a smaller group."""
    multiples = [w for w in group.widths if _is_multiple(group, w, STEPS[0])]
    return max(multiples[:2], default=group.widths[-1])
