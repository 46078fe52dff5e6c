"""How long a model takes on a runtime: timed, and predicted for other widths."""

from amc.latency.folder import write_probes
from amc.latency.model import LatencyModel
from amc.latency.profiling import latency_model
from amc.latency.runtimes import Runtime, time_files, time_together
from amc.latency.work import traffic_cost

__all__ = [
    "LatencyModel",
    "Runtime",
    "latency_model",
    "time_files",
    "time_together",
    "traffic_cost",
    "write_probes",
]
