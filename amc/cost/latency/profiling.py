"""Get a latency model: from timings taken here, cached, or brought from another machine."""

from pathlib import Path

from torch import nn

from amc.cost.latency import cache
from amc.cost.latency.folder import read_timings
from amc.cost.latency.model import LatencyModel, fit
from amc.cost.latency.probes import build, design, distinct
from amc.cost.latency.runtimes import Runtime, time_together
from amc.cost.latency.time_probes import SHEET
from amc.cost.latency.work import fingerprint
from amc.data import Batch, Forward
from amc.errors import AmcError
from amc.graph import ChannelGraph
from amc.progress import SILENT, Progress
from amc.storage.journal import NO_JOURNAL, Journal


def latency_model(
    runtime: Runtime,
    model: nn.Module,
    forward: Forward,
    example: Batch,
    graph: ChannelGraph,
    progress: Progress = SILENT,
    timings: Path | None = None,
    journal: Journal = NO_JOURNAL,
) -> LatencyModel:
    """Fit a latency model to the timings of a few pruned copies of `model`.

    Args:
        example: the two samples that `graph` was traced on.
        timings: a folder of `write_probes`, filled in. Then nothing is timed here.
    """

    def brought(folder: Path) -> dict[str, float]:
        if odd := fit(graph, runtime.batch, seconds := read_timings(folder, runtime, graph))[1]:
            raise AmcError(
                f"{Path(folder, SHEET)}: the timings contradict each other, most of all that of "
                f"{odd}.onnx: check the rows, or time them again on an idle device"
            )
        return seconds

    def timed() -> dict[str, float]:
        probes = distinct(design(graph))
        key = [fingerprint(graph), probes, runtime.identity()]
        if (seconds := cache.load(key, probes)) and not fit(graph, runtime.batch, seconds)[1]:
            return seconds
        models = {name: (build(graph, model, widths), example) for name, widths in probes.items()}
        cache.store(key, seconds := time_together(runtime, forward, models, progress))
        return seconds

    seconds = journal.keep("timings", timed if timings is None else lambda: brought(timings))
    return fit(graph, runtime.batch, seconds)[0]
