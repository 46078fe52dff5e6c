"""The runtimes, and timing models on them."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc import parallel
from amc.cost.latency.time_probes import interleave, open_session
from amc.data import Batch, Forward
from amc.data.seeding import seeded
from amc.errors import AmcError, first_line
from amc.exporting.onnx_graph import feed, to_onnx
from amc.graph.copying import move
from amc.model.device import pick_device, portable
from amc.progress import SILENT, Progress

_TITLES = {"onnx": "ONNX Runtime", "torch": "PyTorch"}


@dataclass(frozen=True)
class Runtime:
    """How a model is run when it is timed: always in float32."""

    name: Literal["onnx", "torch"] = "onnx"
    threads: int = 1
    batch: int = 1
    device: str = "cpu"
    """Where PyTorch runs. ONNX Runtime always runs on the CPU."""

    def __post_init__(self) -> None:
        if self.name not in _TITLES:
            raise AmcError(f"unknown runtime {self.name!r}: use onnx or torch")
        for option, value in (("threads", self.threads), ("batch", self.batch)):
            if not isinstance(value, int) or value < 1:
                raise AmcError(f"{option} must be a whole number, at least 1, not {value!r}")

    def __str__(self) -> str:
        if self.name == "torch" and self.device != "cpu":
            return f"PyTorch on {self.device}, batch {self.batch}"
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{_TITLES[self.name]}, {threads}, batch {self.batch}"

    def batch_of(self, example: Batch) -> Batch:
        """An example of two samples, repeated or cut to this runtime's batch size."""

        def resized(x: Tensor) -> Tensor:
            x = x[torch.arange(self.batch) % 2] if x.shape[:1] == (2,) else x
            return (x.float() if x.is_floating_point() else x).contiguous()

        return tree_map_only(Tensor, resized, example)

    def identity(self) -> list[object]:
        """All that timings depend on, except the model."""
        found: list[object] = [str(self), self.threads, platform.machine(), platform.processor()]
        found += [os.cpu_count(), _cpu_model()]
        if self.name == "onnx":
            return [*found, onnxruntime.__version__]
        if (device := pick_device(self.device)).type == "cuda":
            found.append(torch.cuda.get_device_name(device))
        return [*found, torch.__version__]


def time_together(
    runtime: Runtime,
    forward: Forward,
    models: Mapping[str, tuple[nn.Module, Batch]],
    progress: Progress = SILENT,
) -> dict[str, float]:
    """The seconds that each model takes for one batch. The leader times them in turns.

    Each comes with an example of two samples, and is not changed.
    """
    given = [(model, forward, runtime.batch_of(example)) for model, example in models.values()]

    def timed() -> dict[str, float]:
        with _explained(runtime):
            if runtime.name == "onnx":
                pairs = zip(graphs, given, strict=True)
                calls = [_session_call(runtime, graph, batch) for graph, (*_, batch) in pairs]
            else:
                calls = [_torch_call(runtime, *each) for each in progress.track(given, "time")]
            with _threads(runtime), torch.inference_mode():
                return interleave(dict(zip(models, calls, strict=True)))

    # How often a model runs depends on the clock, so it must not draw from the caller's generators.
    with seeded(0):
        if runtime.name == "onnx":
            graphs = parallel.map(lambda each: to_onnx(*each), given, progress.of("time"))
        return parallel.lead(timed)


def time_files(runtime: Runtime, files: Sequence[Path], example: Batch) -> dict[Path, float]:
    """The same for ONNX files that take batches like `example`."""
    batch = runtime.batch_of(example)
    with _explained(runtime):
        calls = {str(file): _session_call(runtime, file.read_bytes(), batch) for file in files}
        return dict(zip(files, interleave(calls).values(), strict=True))


@contextmanager
def _explained(runtime: Runtime) -> Iterator[None]:
    try:
        yield
    except AmcError:
        raise
    except Exception as error:  # the runtimes and the model have no one error type
        raise AmcError(f"cannot time the model ({runtime}): {first_line(error)}") from error


def _session_call(runtime: Runtime, graph: bytes, batch: Batch) -> Callable[[], object]:
    session = open_session(graph, runtime.threads)
    return partial(session.run, None, feed(session, batch))


def _torch_call(
    runtime: Runtime, model: nn.Module, forward: Forward, batch: Batch
) -> Callable[[], object]:
    device = pick_device(runtime.device)
    model = move(portable(model), device)
    batch = tree_map_only(Tensor, lambda x: x.to(device), batch)

    def call() -> None:
        forward(model, batch)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    return call


@contextmanager
def _threads(runtime: Runtime) -> Iterator[None]:
    if runtime.name != "torch":
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(runtime.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cpu_model() -> list[str]:
    """On Linux, where a home folder may serve many machines and `platform` names no model."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text(errors="replace").splitlines() if info.exists() else []
    return sorted({line for line in lines if line.startswith(("model", "CPU part"))})
