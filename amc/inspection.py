"""What can be pruned in a model, found without pruning it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amc.cost.count import count_params
from amc.cost.model import FlopsCost, Span
from amc.envs.adapters import Adapter, rebuild, resolve
from amc.errors import AmcError
from amc.graph import trace


@dataclass(frozen=True)
class GroupFacts:
    name: str
    channels: int
    fewest: int
    """Channels at the narrowest legal width."""
    widths: int
    """How many widths are legal."""
    share: float
    """Of all FLOPs, those of the layers that the group touches. Neighbours overlap."""


@dataclass(frozen=True)
class Inspection:
    groups: list[GroupFacts]
    frozen: dict[str, str]
    flops: int
    params: int
    floor: float
    """The lowest reachable budget, rounded up so that it can be asked for."""


def architecture(model: str, weights: Path | None, preprocessing: dict[str, Any]) -> Adapter:
    """Like `resolve`, but a named model needs no weights, and downloads none."""
    try:
        adapter = resolve(model, weights, **preprocessing)
    except AmcError:
        if weights is None:
            with suppress(AmcError):  # unless all it lacked was weights, the first error stands
                return rebuild({"model": model}, preprocessing, pretrained=False)
        raise
    if adapter.source.get("pretrained"):
        return rebuild(adapter.source, adapter.preprocessing, pretrained=False)
    return adapter


def inspect(adapter: Adapter, data: Any = None) -> Inspection:
    """Trace the adapter's model. `data` is needed only where the input size is not known."""
    example = adapter.example(adapter.samples(data))
    model = adapter.build().eval()
    graph = trace(model, adapter.forward, example, adapter.leave_alone)
    cost = FlopsCost(graph)
    span = Span.of(graph, cost)
    groups = [
        GroupFacts(
            name=group.name,
            channels=group.channels,
            fewest=group.channels * group.widths[0] // group.widths[-1],
            widths=len(group.widths),
            share=float(touched / span.full),
        )
        for group, touched in zip(graph.groups, cost.touched, strict=True)
    ]
    floor = span.floor if groups else 1.0
    return Inspection(groups, graph.frozen, span.full, count_params(model), floor)
