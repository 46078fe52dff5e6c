"""The timings that a latency model is fitted to: taken here, or brought from another machine."""

from pathlib import Path

from amc import parallel
from amc.cost.latency import cache
from amc.cost.latency.folder import read_timings
from amc.cost.latency.model import fit
from amc.cost.latency.probes import build, design, distinct
from amc.cost.latency.runtimes import Runtime, time_together
from amc.cost.latency.time_probes import SHEET
from amc.cost.latency.work import fingerprint
from amc.data import Forward
from amc.errors import AmcError
from amc.model.traced import TracedModel
from amc.progress import SILENT, Progress


def probe_timings(
    runtime: Runtime,
    original: TracedModel,
    forward: Forward,
    folder: Path | None = None,
    progress: Progress = SILENT,
) -> dict[str, float]:
    """The seconds of a few pruned copies of the model, which `fit` turns into a latency model.

    With a `folder` that `write_probes` made and the user has filled in, nothing is timed here.
    """
    graph = original.graph
    if folder is not None:
        if odd := fit(graph, runtime.batch, seconds := read_timings(folder, runtime, graph))[1]:
            raise AmcError(
                f"{Path(folder, SHEET)}: the timings contradict each other, most of all that of "
                f"{odd}.onnx: check the rows, or time them again on an idle device"
            )
        return seconds
    probes = distinct(design(graph))
    key = [fingerprint(graph), probes, runtime.identity()]
    known = parallel.lead(lambda: cache.load(key, probes))
    if known and not fit(graph, runtime.batch, known)[1]:
        return known
    models = {n: (build(graph, original.module, w), original.example) for n, w in probes.items()}
    seconds = time_together(runtime, forward, models, progress)
    parallel.lead(lambda: cache.store(key, seconds))
    return seconds
