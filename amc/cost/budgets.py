"""What a model costs at each input size that it may take, and what it is allowed to cost."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from amc.cost.latency import LatencyModel
from amc.cost.model import Cost, Costs, FlopsCost, Limits, ParamsCost, Span, as_one
from amc.cost.units import amount
from amc.data.resizing import Size, resized
from amc.errors import AmcError
from amc.graph.flops import count_flops
from amc.model.resolution import Resolutions
from amc.progress import Progress
from amc.settings import Limit

Asked = Sequence[Mapping[str, Limit]]
"""For each model that a run is to make, its limits by kind, as the user wrote them."""


@dataclass(frozen=True)
class Budget:
    """Limits on the model at one input size, with the functions that give a policy's costs."""

    limits: Limits
    costs: Costs
    size: Size | None = None

    @property
    def name(self) -> str:
        """It tells this budget from the run's others."""
        limits = (f"{kind}{limit}" for kind, limit in self.limits.items())
        return "_".join([*limits, *map(str, self.size or ())])

    def as_one(self) -> tuple[Cost, int]:
        """One cost and one limit that stand for all the limits."""
        return as_one(self.costs, self.limits)

    def with_limits(self, limits: Limits) -> "Budget":
        return replace(self, limits=self.limits | limits)


class CostModel:
    """The costs of a model as functions of its groups' widths.

    Attributes:
        sizes: the input sizes to choose from, the largest first.
        widths: the legal widths of each group. A latency budget keeps to the fast ones.
        full: the original's cost, by kind.
    """

    def __init__(
        self, resolutions: Resolutions, size: Size | None, latency: LatencyModel | None = None
    ) -> None:
        graph, module = resolutions.original.graph, resolutions.original.module
        self.resolutions, self.sizes, self._latency = resolutions, [size], latency
        self._params = ParamsCost(graph, module)
        self.widths = [latency.widths(g) for g in graph.groups] if latency else graph.widths
        self.full = self._unpruned(None)

    def at(self, size: Size | None) -> Costs:
        graph = self.resolutions.graph(size)
        assert graph is not None
        found: dict[str, Cost] = {"flops": FlopsCost(graph), "params": self._params}
        return found | ({"latency": self._latency.cost(graph)} if self._latency else {})

    def spans(self, size: Size | None) -> dict[str, Span]:
        return {kind: Span.of(self.widths, cost) for kind, cost in self.at(size).items()}

    def resolve(self, asked: Asked) -> list[Limits]:
        """The limits as amounts. Raises for one that is out of reach, or is met already."""
        full, spans = self.full, self.spans(self.sizes[-1])
        budgets = [self._amounts(each) for each in asked]
        for each, limits in zip(asked, budgets, strict=True):
            for kind, limit in limits.items():
                if limit < (least := spans[kind].least):
                    floor = f"{Span(least, full[kind]).floor:g}"
                    if each[kind].amount:
                        floor = f"{amount(kind, least)}, which is {floor}"
                    wanted = f"{kind} {each[kind].given}"
                    raise AmcError(
                        f"{wanted} is out of reach: the lowest for this model is {floor}"
                    )
            if len(limits) == len(each) and _within(full, limits):
                has = " and ".join(amount(kind, full[kind]) for kind in limits)
                raise AmcError(f"the original already meets the budget, with {has}")
        return budgets

    def add_smaller_sizes(self, asked: Asked, progress: Progress) -> None:
        """Add every second size, until no budget would need pruning for its FLOPs or latency."""
        shrinking = [self._amounts(each) | {"params": self.full["params"]} for each in asked]
        smaller = self.resolutions.smaller
        for size in progress.track(smaller[1::2] or smaller, "trace"):
            enough = all(_within(self._unpruned(self.sizes[-1]), limits) for limits in shrinking)
            if not (asked and enough) and self.resolutions.graph(size):
                self.sizes.append(size)

    def sizes_within(self, limits: Limits) -> list[Size | None]:
        """The sizes at which pruning can meet the limits, down to the first that needs none."""
        found = []
        for size in self.sizes:
            spans = self.spans(size)
            if all(spans[kind].least <= limit for kind, limit in limits.items()):
                found.append(size)
            if all(spans[kind].full <= limit for kind, limit in limits.items()):
                break
        return found

    def size_alone(self, limits: Limits) -> Size | None:
        """The largest input size at which the unpruned model meets the limits, if there is one."""
        resolutions, original = self.resolutions, self.resolutions.original

        def fits(size: Size) -> bool:
            if "latency" in limits:
                return bool(resolutions.graph(size)) and _within(self._unpruned(size), limits)
            example = resized(original.example, size)
            flops = count_flops(original.module, resolutions.forward, example)
            return _within({"flops": flops}, limits)

        if not _within({"params": self.full["params"]}, limits):
            return None
        index = bisect_left(resolutions.smaller, True, key=fits)
        return resolutions.smaller[index] if index < len(resolutions.smaller) else None

    def _amounts(self, asked: Mapping[str, Limit]) -> Limits:
        """Latency is left out until the model has been timed."""
        return {kind: x.of(self.full[kind]) for kind, x in asked.items() if kind in self.full}

    def _unpruned(self, size: Size | None) -> Limits:
        return {kind: span.full for kind, span in self.spans(size).items()}


def _within(costs: Limits, limits: Limits) -> bool:
    return all(costs[kind] <= limits[kind] for kind in costs.keys() & limits.keys())
