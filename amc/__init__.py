"""AMC: prune a trained PyTorch network to a budget of FLOPs, parameters or latency.

    result = amc.prune("mobilenetv2", "images/", flops=0.5)
    result.save("checkpoints/mine")
    model = amc.load("checkpoints/mine")

Names are imported on first use, so that `amc --help` does not wait for PyTorch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

import gymnasium

from amc.errors import AmcError
from amc.settings import CompressSettings, Settings, Tuning

__all__ = [
    "Adapter",
    "AmcError",
    "CompressSettings",
    "Compressed",
    "Result",
    "Settings",
    "Tuning",
    "compress",
    "export",
    "finetune",
    "load",
    "prune",
]

# Otherwise ONNX Runtime reports to Microsoft from the moment that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# `gymnasium.make("amc:amc/ChannelPruning-v0")` imports this package and expects to find the id.
gymnasium.register("amc/ChannelPruning-v0", entry_point="amc.workflows.environment:make_env")

if TYPE_CHECKING:
    from amc.envs.adapters import Adapter
    from amc.result import Compressed, Result
    from amc.workflows.compress import compress
    from amc.workflows.export import export
    from amc.workflows.finetune import finetune
    from amc.workflows.load import load
    from amc.workflows.prune import prune
else:
    _HOMES = {
        "Adapter": "amc.envs.adapters",
        "Compressed": "amc.result",
        "Result": "amc.result",
        "compress": "amc.workflows.compress",
        "export": "amc.workflows.export",
        "finetune": "amc.workflows.finetune",
        "load": "amc.workflows.load",
        "prune": "amc.workflows.prune",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'amc' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
