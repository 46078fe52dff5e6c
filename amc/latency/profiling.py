"""Get a latency model: from timings taken here, cached, or brought from another machine."""

from pathlib import Path

from torch import nn

from amc.artifacts.program import Forward
from amc.data import Batch
from amc.errors import AmcError
from amc.graph import ChannelGraph
from amc.latency import cache
from amc.latency.folder import read_timings
from amc.latency.model import LatencyModel, fit
from amc.latency.probes import build, design, distinct
from amc.latency.runtimes import Runtime, time_together
from amc.latency.time_probes import SHEET
from amc.latency.work import fingerprint
from amc.progress import SILENT, Progress


def latency_model(
    runtime: Runtime,
    model: nn.Module,
    forward: Forward,
    example: Batch,
    graph: ChannelGraph,
    progress: Progress = SILENT,
    timings: Path | None = None,
) -> LatencyModel:
    """Fit a latency model to the timings of a few pruned copies of `model`.

    Args:
        example: the two samples that `graph` was traced on.
        timings: a folder of `write_probes`, filled in. Then nothing is timed here.
    """
    if timings is not None:
        fitted, odd = fit(graph, runtime.batch, read_timings(timings, runtime, graph))
        if odd:
            raise AmcError(
                f"{Path(timings, SHEET)}: the timings contradict each other, most of all that of "
                f"{odd}.onnx: check the rows, or time them again on an idle device"
            )
        return fitted

    probes = distinct(design(graph))
    key = [fingerprint(graph), probes, runtime.identity()]
    if seconds := cache.load(key, probes):
        fitted, odd = fit(graph, runtime.batch, seconds)
        if not odd:
            return fitted
    models = {name: (build(graph, model, widths), example) for name, widths in probes.items()}
    seconds = time_together(runtime, forward, models, progress)
    cache.store(key, seconds)
    return fit(graph, runtime.batch, seconds)[0]
