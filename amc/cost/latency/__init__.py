"""How long a model takes on a runtime: timed, and predicted for other widths."""

from amc.cost.latency.folder import write_probes
from amc.cost.latency.model import LatencyModel, fit
from amc.cost.latency.profiling import probe_timings
from amc.cost.latency.runtimes import Runtime, time_files, time_together
from amc.cost.latency.work import traffic_cost

__all__ = [
    "LatencyModel",
    "Runtime",
    "fit",
    "probe_timings",
    "time_files",
    "time_together",
    "traffic_cost",
    "write_probes",
]
