"""What the model costs at each input size that it may take, and what it is allowed to cost."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc.cost.latency import LatencyModel, Runtime, latency_model
from amc.cost.model import Cost, FlopsCost, Limits, ParamsCost, Span
from amc.data import Forward
from amc.data.batches import on_device
from amc.data.resizing import Size, image_size, output_shapes, resized
from amc.errors import AmcError
from amc.exporting.program import portable
from amc.graph import ChannelGraph, trace
from amc.graph.flops import count_flops
from amc.progress import Progress
from amc.report import wording
from amc.settings import Limit, Settings
from amc.storage.journal import Journal


@dataclass(frozen=True, eq=False)
class View:
    """The model at one input size."""

    call: Forward
    size: Size | None
    """None for the original's own."""
    graph: ChannelGraph

    def forward(self, model: nn.Module, batch: Any) -> Any:
        """On a batch at the original's size."""
        return self.call(model, resized(batch, self.size))


class Costing:
    """Resolves a run's budgets, and raises `AmcError` for one that cannot be met.

    Attributes:
        views: the input sizes to choose from, the largest first.
        widths: the legal widths of each group. A latency budget keeps to the fast ones.
        full: the original's cost, by kind.
        budgets: the limits for each model that the run is to make; none under `max_drop`.
    """

    def __init__(
        self,
        forward: Forward,
        leave_alone: Sequence[str],
        model: nn.Module,
        example: Any,
        graph: ChannelGraph,
        settings: Settings,
        runtime: Runtime,
        progress: Progress,
        journal: Journal,
    ) -> None:
        self.forward, self.leave_alone, self.model, self.example = (
            forward,
            leave_alone,
            model,
            example,
        )
        self.graph, self.runtime = graph, runtime
        self.native = image_size(example)
        self.widths = graph.widths
        self._params = ParamsCost(graph, model)
        self._latency: LatencyModel | None = None
        self._traced: dict[Size | None, View | None] = {None: View(forward, None, graph)}

        asked = settings.budgets()
        self.views = [self._fixed_view(settings.resolution)]
        if settings.resolution == "auto":
            self._require_other_sizes()
        else:  # the other budgets need not wait for the timings
            self._resolve([{k: v for k, v in each.items() if k != "latency"} for each in asked])
        if settings.latency is not None:
            timings = settings.timings and Path(settings.timings).expanduser()
            self._latency = latency_model(
                runtime, model, forward, example, graph, progress, timings or None, journal
            )
            self.widths = [self._latency.widths(group) for group in graph.groups]
        if settings.resolution == "auto":
            self._add_smaller_views(asked, progress)
        self.budgets = self._resolve(asked)
        for limits in self.budgets:
            if _within(full := self.full, limits):
                has = " and ".join(wording.amount(kind, full[kind]) for kind in limits)
                raise AmcError(f"the original already meets the budget, with {has}")

    @property
    def full(self) -> Limits:
        return self._whole(View(self.forward, None, self.graph))

    def costs(self, view: View) -> dict[str, Cost]:
        found: dict[str, Cost] = {"flops": FlopsCost(view.graph), "params": self._params}
        return found | ({"latency": self._latency.cost(view.graph)} if self._latency else {})

    def spans(self, view: View) -> dict[str, Span]:
        return {kind: Span.of(self.widths, cost) for kind, cost in self.costs(view).items()}

    def views_within(self, limits: Limits) -> list[View]:
        """Those that pruning can fit, down to the first that needs none."""
        found = []
        for view in self.views:
            spans = self.spans(view)
            if all(spans[kind].least <= limit for kind, limit in limits.items()):
                found.append(view)
            if all(spans[kind].full <= limit for kind, limit in limits.items()):
                break
        return found

    def size_alone(self, limits: Limits) -> Size | None:
        """The largest input size at which the unpruned model meets the limits, if there is one."""

        def fits(size: Size) -> bool:
            if "latency" in limits:
                view = self._view(size)
                return view is not None and _within(self._whole(view), limits)
            flops = count_flops(self.model, self.forward, resized(self.example, size))
            return _within({"flops": flops}, limits)

        if not _within({"params": self.full["params"]}, limits):
            return None
        index = bisect_left(self._sizes, True, key=fits)
        return self._sizes[index] if index < len(self._sizes) else None

    def _whole(self, view: View) -> Limits:
        return {kind: span.full for kind, span in self.spans(view).items()}

    def _resolve(self, asked: list[dict[str, Limit]]) -> list[Limits]:
        full, spans = self.full, self.spans(self.views[-1])
        budgets = [{kind: limit.of(full[kind]) for kind, limit in each.items()} for each in asked]
        for each, limits in zip(asked, budgets, strict=True):
            for kind, limit in each.items():
                if limits[kind] < (least := spans[kind].least):
                    floor = f"{Span(least, full[kind]).floor:g}"
                    if limit.amount:
                        floor = f"{wording.amount(kind, least)}, which is {floor}"
                    wanted = f"{kind} {limit.given}"
                    raise AmcError(
                        f"{wanted} is out of reach: the lowest for this model is {floor}"
                    )
        return budgets

    def _fixed_view(self, resolution: int | str | None) -> View:
        size = None
        if isinstance(resolution, int):
            if self.native is None or resolution > min(self.native):
                self._require_other_sizes()
                raise AmcError(
                    f"resolution {resolution} is above the original's {wording.size(self.native)}"
                )
            size = self._scaled(resolution) if resolution < min(self.native) else None
        if (size and not self._accepts(size)) or (view := self._view(size)) is None:
            raise AmcError(
                f"the model does not take inputs of {wording.size(size)}, "
                "or its outputs then have other shapes"
            )
        return view

    def _require_other_sizes(self) -> None:
        if self.native is None:
            raise AmcError("resolution needs inputs that are images, all of one size")
        if not self._sizes:
            raise AmcError(
                f"the model takes no inputs smaller than {wording.size(self.native)}, "
                "or its outputs then have other shapes"
            )

    def _add_smaller_views(self, asked: list[dict[str, Limit]], progress: Progress) -> None:
        """Every second size, until no budget would need pruning for its FLOPs or latency."""
        full = self.full
        shrinking = [
            {kind: limit.of(full[kind]) for kind, limit in each.items() if kind != "params"}
            for each in asked
        ]
        for size in progress.track(self._sizes[1::2] or self._sizes, "trace"):
            whole = self._whole(self.views[-1])
            if asked and all(_within(whole, limits) for limits in shrinking):
                continue
            if view := self._view(size):
                self.views.append(view)

    @cached_property
    def _sizes(self) -> list[Size]:
        """The smaller sizes that the model takes, down to a quarter: in steps of 8 from 224."""
        side = min(self.native or (0,))
        step = 1 << max((side // 24).bit_length() - 1, 0)
        sides = range((side - 1) // step * step, max(side // 4 - 1, 1), -step)
        return [size for size in map(self._scaled, sides) if self._accepts(size)]

    def _scaled(self, shorter: int) -> Size:
        assert self.native is not None
        height, width = (round(side * shorter / min(self.native)) for side in self.native)
        return height, width

    def _accepts(self, size: Size) -> bool:
        return self._shapes(resized(self.example, size)) == self._native_shapes

    @cached_property
    def _native_shapes(self) -> list[torch.Size] | None:
        return self._shapes(self.example)

    def _shapes(self, batch: Any) -> list[torch.Size] | None:
        return output_shapes(partial(self.forward, self.model), batch)

    def _view(self, size: Size | None) -> View | None:
        """None where the model cannot be traced at that size, or has other groups there."""
        if size not in self._traced:
            self._traced[size] = None
            example = on_device(resized(self.example, size), "cpu")
            with suppress(AmcError):
                graph = trace(portable(self.model), self.forward, example, self.leave_alone)
                ours, theirs = ([(g.name, g.widths) for g in x.groups] for x in (graph, self.graph))
                self._traced[size] = View(self.forward, size, graph) if ours == theirs else None
        return self._traced[size]


def _within(costs: Limits, limits: Limits) -> bool:
    return all(costs[kind] <= limits[kind] for kind in costs.keys() & limits.keys())
