"""What can be pruned in a model, found without pruning it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from amc.cost.latency import Runtime, fit, probe_timings, traffic_cost, write_probes
from amc.cost.model import Cost, FlopsCost, ParamsCost, Span
from amc.envs.adapters import Adapter, rebuild, resolve, task_of
from amc.errors import AmcError
from amc.graph import ChannelGraph
from amc.model.device import pick_device
from amc.model.traced import TracedModel, trace_model
from amc.progress import SILENT, Progress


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
    traffic_share: float
    """The same for the numbers that are read from and written to memory."""
    latency_share: float | None
    """The same for the time by the latency model, less the fixed cost of each operator."""


@dataclass(frozen=True)
class LatencyFacts:
    seconds: float
    """For one batch."""
    floor: float
    """The lowest reachable budget at widths that the runtime is fast at."""
    step: int
    """Those widths are multiples of this many channels."""


@dataclass(frozen=True)
class Inspection:
    groups: list[GroupFacts]
    frozen: dict[str, str]
    flops: int
    params: int
    floor: float
    """The lowest reachable budget of FLOPs, rounded up so that it can be asked for."""
    params_floor: float
    runtime: str
    latency: LatencyFacts | None
    untimed: str | None
    """Why `latency` is None."""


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


def inspect(
    adapter: Adapter,
    data: Any = None,
    runtime: Runtime | None = None,
    timings: Path | None = None,
    progress: Progress = SILENT,
) -> Inspection:
    """Trace the adapter's model, and time it on `runtime`, by default ONNX Runtime.

    `data` is needed only where the input size is not known.
    """
    runtime = runtime or Runtime()
    pick_device(runtime.device)
    original = _traced(adapter, data)
    graph = original.graph
    flops, params = FlopsCost(graph), ParamsCost(graph, original.module)

    latency, untimed = None, None
    latency_shares: Sequence[float | None] = [None] * len(graph.groups)
    try:
        seconds = probe_timings(runtime, original, adapter.forward, timings, progress)
    except AmcError as error:
        if timings is not None:  # then the fault is in the folder, not the model
            raise
        untimed = str(error)
    else:
        cost = (timed := fit(graph, runtime.batch, seconds)[0]).cost(graph)
        span = Span.of([timed.widths(group) for group in graph.groups], cost)
        latency = LatencyFacts(span.full / 1e9, span.floor, timed.step)
        latency_shares = _shares(graph, cost)

    shares = _shares(graph, flops), _shares(graph, traffic_cost(graph)), latency_shares
    groups = [
        GroupFacts(
            name=group.name,
            channels=group.channels,
            fewest=group.channels * group.widths[0] // group.widths[-1],
            widths=len(group.widths),
            share=share,
            traffic_share=traffic_share,
            latency_share=latency_share,
        )
        for group, share, traffic_share, latency_share in zip(graph.groups, *shares, strict=True)
    ]
    flops_span, params_span = Span.of(graph.widths, flops), Span.of(graph.widths, params)
    return Inspection(
        groups=groups,
        frozen=graph.frozen,
        flops=flops_span.full,
        params=params_span.full,
        floor=flops_span.floor,
        params_floor=params_span.floor,
        runtime=str(runtime),
        latency=latency,
        untimed=untimed,
    )


def probes(
    adapter: Adapter, data: Any, runtime: Runtime, folder: Path, progress: Progress = SILENT
) -> None:
    """Write the files that `inspect` and a latency budget take as `timings`, once timed."""
    original = _traced(adapter, data)
    model, example, graph = original.module, original.example, original.graph
    write_probes(folder, runtime, model, adapter.forward, example, graph, progress)


def _traced(adapter: Adapter, data: Any) -> TracedModel:
    build = cache(adapter.build)
    example = adapter.example(adapter.samples(data, build=build))
    with torch.no_grad():
        return trace_model(
            build(), task_of(adapter), example, pick_device("cpu"), adapter.leave_alone
        )


def _shares(graph: ChannelGraph, cost: Cost) -> list[float]:
    return (cost.touched / Span.of(graph.widths, cost).full).tolist()
