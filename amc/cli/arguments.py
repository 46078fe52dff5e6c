"""The commands' options. A field's docstring is its help. Nothing here imports PyTorch."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from amc.exporting.formats import FORMATS
from amc.settings import LOG_FOLDER, CompressSettings, RuntimeName, Settings, Tuning, check_choice


def seconds(text: str) -> float:
    """90, 90s, 20m or 1.5h, in seconds."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([smh]?)", text)
    if match is None or float(match[1]) == 0:
        raise ValueError(f"expected a time such as 90, 90s, 20m or 1h, not {text!r}")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[match[2]]


def _log_folder(words: list[str]) -> str:
    if len(words) > 1:
        raise ValueError("expected one folder, or none")
    return words[0] if words else LOG_FOLDER


def _formats(words: list[str]) -> tuple[str, ...]:
    for word in words:
        check_choice("format", word, tuple(FORMATS))
    return tuple(words)


def _read_by(read: Callable[[list[str]], Any], metavar: str, nargs: Any = 1) -> Any:
    return PrimitiveConstructorSpec[Any](
        nargs, metavar, read, is_instance=lambda _: True, str_from_instance=lambda x: [str(x)]
    )


_Duration = Annotated[Any, _read_by(lambda words: seconds(words[0]), "TIME")]
_Budget = Annotated[Any, _read_by(tuple, "BUDGET ...", "*")]
_Side = Annotated[Any, _read_by(lambda w: int(w[0]) if w[0].isdecimal() else w[0], "N | auto")]
_LogFolder = Annotated[Any, _read_by(_log_folder, "[DIR]", "*")]
_Run = Annotated[Path | None, tyro.conf.arg(metavar="RUN")]
_Model = Annotated[str | None, tyro.conf.arg(metavar="MODEL")]
_Formats = Annotated[Any, _read_by(_formats, "{" + ",".join(FORMATS) + "} ...", "*")]
_Amount = Annotated[Any, _read_by(lambda words: words[0], "AMOUNT")]
_PerChannel = Annotated[tuple[float, ...] | None, tyro.conf.arg(metavar="FLOAT ...")]


@dataclass(frozen=True)
class Options(Settings):
    """How to prune."""

    flops: _Budget = None
    params: _Budget = None
    latency: _Budget = None
    resolution: _Side = None
    tensorboard: _LogFolder = None
    """Log the search under DIR, by default checkpoints/tensorboard."""
    time_limit: _Duration = None
    """Plan the run to fit this time: 90, 90s, 20m or 1h. More gives a better model."""


@dataclass(frozen=True, kw_only=True)
class Images:
    """How to preprocess image files. A named model brings its own; any other needs all three."""

    input_size: Annotated[tuple[int, ...] | None, tyro.conf.arg(metavar="SIZE | C H W")] = None
    """The model's input: 224, or 3 224 224."""
    mean: _PerChannel = None
    """Subtracted from each channel, after scaling pixels to [0, 1]."""
    std: _PerChannel = None
    """What each channel is then divided by."""


@dataclass(frozen=True, kw_only=True)
class _OnModel:
    model: Annotated[str, tyro.conf.arg(metavar="MODEL")]
    """mobilenetv2, resnet18, timm:NAME, torchvision:NAME, or file.py:NAME (factory or adapter)."""
    weights: Path | None = None
    """Trained weights: safetensors or a torch.save file. FILE:KEY picks one of several."""
    images: Images = field(default_factory=Images)


@dataclass(frozen=True, kw_only=True)
class _OnData:
    data: Path | None = None
    """A folder of images or an .npz. Without it, images are synthesised from the model."""
    test_data: Path | None = None
    """Used only for the final figures."""


@dataclass(frozen=True, kw_only=True)
class _Resumable(_OnData):
    resume: _Run = None
    """Continue this unfinished run. It needs no other option, except --model for your own file."""


@dataclass(frozen=True, kw_only=True)
class _OnDevice:
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default, a GPU when there is one."""


@dataclass(frozen=True, kw_only=True)
class Train(_Resumable, _OnModel):
    """Prune a model to a budget and save the run."""

    run: Annotated[_Run, tyro.conf.Positional] = None
    """A saved run to prune again. Then only your own model has to be given."""
    model: _Model = None  # type: ignore[assignment]
    out: Path | None = None
    """A new or empty folder for the run. By default, checkpoints/<model>-<budget>."""
    settings: Options = field(default_factory=Options)


@dataclass(frozen=True, kw_only=True)
class _OnArchitecture(_OnModel):
    data: Path | None = None
    """Samples to trace with, where the input size is not known."""
    threads: int = 1
    """The runtime's threads."""
    batch: int = 1
    """The runtime's batch size."""


@dataclass(frozen=True, kw_only=True)
class Inspect(_OnDevice, _OnArchitecture):
    """Show what can be pruned in a model, what it costs, and the lowest budgets."""

    runtime: RuntimeName = "onnx"
    """What latency is measured on: ONNX Runtime on the CPU, or PyTorch on the device."""
    timings: Path | None = None
    """A folder of `amc probes` that was timed on another machine."""


@dataclass(frozen=True, kw_only=True)
class Probes(_OnArchitecture):
    """Write ONNX files to time on a phone or board, for train --latency --timings."""

    out: Path
    """A new or empty folder."""


@dataclass(frozen=True, kw_only=True)
class _OnRun:
    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """The run's folder, or an .amcz file."""
    model: _Model = None
    """Your own model, as it was given to train. A named model needs none."""
    weights: Path | None = None
    """The original's weights, as they were given to train."""


@dataclass(frozen=True)
class TuningOptions(Tuning):
    """How long to train."""

    time_limit: _Duration = None
    """Fit the whole command into this time: 90, 90s, 20m or 1h."""


@dataclass(frozen=True, kw_only=True)
class Finetune(_Resumable, _OnRun):
    """Win back accuracy by training a saved run for longer, and save that as a new run."""

    run: Annotated[_Run, tyro.conf.Positional] = None  # type: ignore[assignment]
    """The run's folder."""
    data: Path | None = None
    """A folder of images or an .npz. Labels are used if it has them."""
    out: Path | None = None
    """A new or empty folder for the new run. By default, checkpoints/<RUN>-finetuned."""
    settings: TuningOptions = field(default_factory=TuningOptions)


@dataclass(frozen=True)
class CompressOptions(CompressSettings):
    """How to compress."""

    size: _Amount = None
    params: _Amount = None


@dataclass(frozen=True, kw_only=True)
class Compress(_OnData, _OnModel):
    """Pack a saved run, or a model, into one small file. It gets no faster."""

    run: Annotated[_Run, tyro.conf.Positional] = None
    """The run's folder. Without it, --model is compressed."""
    model: _Model = None  # type: ignore[assignment]
    """A model, as for train. With a run, only your own model has to be given."""
    out: Path | None = None
    """A new .amcz file. By default, checkpoints/<model>-<size>.amcz."""
    settings: CompressOptions = field(default_factory=CompressOptions)


@dataclass(frozen=True, kw_only=True)
class Eval(_OnDevice, _OnRun):
    """Measure a saved run on data, beside its original where that is at hand."""

    data: Path | None = None
    """A folder of images or an .npz. By default the adapter's test_data(), or else its data()."""


@dataclass(frozen=True, kw_only=True)
class Export(_OnRun):
    """Write a saved run as ONNX and torch.export files, which need no AMC."""

    formats: _Formats = ("onnx", "pt2")
    """Which files to write."""
    int8: bool = False
    """Also write an 8-bit ONNX file, calibrated on --data."""
    data: Path | None = None
    """A folder of images or an .npz: for --int8, or where the input size is not known."""
    out: Path | None = None
    """The folder to write to. By default, the run's."""


Command = Train | Finetune | Compress | Inspect | Probes | Eval | Export
COMMANDS: dict[str, Any] = {
    "train": Train,
    "finetune": Finetune,
    "compress": Compress,
    "inspect": Inspect,
    "eval": Eval,
    "export": Export,
    "probes": Probes,
}
