"""Latency as a sum of kinds of work, at rates that are fitted to timings."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from amc.cost.latency.probes import NARROW, ORIGINAL, STEPS, aligned, design, distinct, step_name
from amc.cost.latency.work import ONCE_A_BATCH, TYPICAL_RATES, total, work
from amc.cost.model import Cost
from amc.graph import ChannelGraph, Group
from amc.graph.flow import Term

Floats = NDArray[np.float64]

NOISE = 0.03
"""Timings closer than this are taken to be equal."""
MISFIT = 1.25
"""A timing that the fitted model misses by this factor contradicts the others."""
PULL = 0.01
"""A rate moves a factor of e from its typical value to mend an error of this much in one timing."""


@dataclass(frozen=True)
class LatencyModel:
    """How one architecture runs on one runtime. Its fields are plain JSON."""

    rates: dict[str, float]
    """Nanoseconds a batch, for a unit of each kind of work."""
    step: int
    """The runtime is fast at multiples of this many channels."""

    def cost(self, graph: ChannelGraph) -> Cost:
        """Nanoseconds a batch. `graph` may be of the same model at another input size."""
        terms = [
            Term(term.flops * self.rates[kind], term.dims)
            for kind, terms in work(graph).items()
            for term in terms
        ]
        # At least a nanosecond from each legal width to the next, so that no two round alike.
        terms += [Term(g.widths[-1] / min(np.diff(g.widths)), [g.bundles[0]]) for g in graph.groups]
        return total(graph, terms)

    def widths(self, group: Group) -> tuple[int, ...]:
        """The legal widths that the runtime is fast at. The last is the full one."""
        return aligned(group, self.step)


def fit(
    graph: ChannelGraph, batch: int, seconds: Mapping[str, float]
) -> tuple[LatencyModel, str | None]:
    """The model that the timings of the distinct probes imply, and one that contradicts it, if any.

    It starts from the probes at the coarsest alignment, and goes on to finer ones for as long as
    removing their few channels saves time.
    """
    probes = design(graph)
    names = {widths: name for name, widths in distinct(probes).items()}
    row = {name: list(names).index(widths) for name, widths in probes.items()}
    times = np.array([seconds[name] * 1e9 for name in names.values()])
    amounts = np.stack([total(graph, terms)(list(names)) for terms in work(graph).values()], 1)
    typical = np.array([r * (1 if k in ONCE_A_BATCH else batch) for k, r in TYPICAL_RATES.items()])

    finer = {step_name(step): step for step in STEPS[1:]}
    used = sorted({row[name] for name in probes if name not in finer})
    rates, step, narrow = _solve(amounts[used], times[used], typical), STEPS[0], row[NARROW]
    for name, candidate in finer.items():
        if row[name] == narrow:  # no legal width is of this kind
            continue
        promised = 1 - amounts[row[name]] @ rates / (amounts[narrow] @ rates)
        saved = 1 - times[row[name]] / times[narrow]
        if saved < min(promised / 3, promised - NOISE):
            break
        used = sorted({*used, row[name]})
        rates, step = _solve(amounts[used], times[used], typical), candidate

    errors = np.abs(np.log(amounts[used] @ rates / times[used]))
    odd = names[list(names)[used[errors.argmax()]]] if errors.max() > np.log(MISFIT) else None
    rates *= times[row[ORIGINAL]] / (amounts[row[ORIGINAL]] @ rates)
    return LatencyModel(dict(zip(TYPICAL_RATES, rates.tolist(), strict=True)), step), odd


def _solve(amounts: NDArray[np.int64], times: Floats, typical: Floats) -> Floats:
    """Least squares on relative errors, by Gauss-Newton on the logarithms of the rates.

    That keeps every rate positive. There are fewer timings than rates, so what they leave open
    stays in its typical proportions.
    """
    shares = amounts * typical / times[:, None]
    logs = np.full(len(typical), -np.log(shares.sum(1)).mean())
    pull = PULL * (np.eye(len(logs)) - 1 / len(logs))
    for length in np.linspace(0.5, 0.02, 100):
        parts = shares * np.exp(logs)
        ratios = parts.sum(1)
        jacobian = np.vstack([parts / ratios[:, None], pull])
        move = np.linalg.lstsq(jacobian, -np.append(np.log(ratios), pull @ logs), rcond=None)[0]
        logs += move * length / max(np.abs(move).max(), length)
    return typical * np.exp(logs)
