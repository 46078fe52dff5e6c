"""The commands' options. A field's docstring is its help. Nothing here imports PyTorch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro import _errors as events
from tyro.constructors import PrimitiveConstructorSpec

from amc.errors import AmcError
from amc.settings import Settings


class UsageError(AmcError):
    """The command line itself is wrong."""


def seconds(text: str) -> float:
    """90, 90s, 20m or 1.5h, in seconds."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([smh]?)", text)
    if match is None or float(match[1]) == 0:
        raise ValueError(f"expected a time such as 90, 90s, 20m or 1h, not {text!r}")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[match[2]]


_DURATION = PrimitiveConstructorSpec[float | None](
    nargs=1,
    metavar="TIME",
    instance_from_str=lambda words: seconds(words[0]),
    is_instance=lambda value: value is None or isinstance(value, float),
    str_from_instance=lambda value: [str(value)],
)
_PerChannel = Annotated[tuple[float, ...] | None, tyro.conf.arg(metavar="FLOAT ...")]


@dataclass(frozen=True)
class Options(Settings):
    """How to prune."""

    time_limit: Annotated[float | None, _DURATION] = None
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
    """Trained weights: safetensors or a state dict."""
    images: Images = field(default_factory=Images)


@dataclass(frozen=True, kw_only=True)
class Train(_OnModel):
    """Prune a model to a FLOPs budget and save the run."""

    data: Path | None = None
    """A folder of images or an .npz. Without it, images are synthesised from the model."""
    test_data: Path | None = None
    """Used only for the final figures."""
    out: Path | None = None
    """A new or empty folder for the run. By default, checkpoints/<model>-flops<percent>."""
    settings: Options = field(default_factory=Options)


@dataclass(frozen=True, kw_only=True)
class Inspect(_OnModel):
    """Show what can be pruned in a model, what cannot and why, and the lowest budget."""

    data: Path | None = None
    """Samples to trace with, where the input size is not known."""


@dataclass(frozen=True, kw_only=True)
class Eval:
    """Measure a saved run on data, beside its original where that is at hand."""

    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """The run's folder."""
    data: Path | None = None
    """A folder of images or an .npz. Needed unless the adapter has data of its own."""
    model: Annotated[str | None, tyro.conf.arg(metavar="MODEL")] = None
    """Your own model, as it was given to train. A named model needs none."""
    weights: Path | None = None
    """The original's weights, as they were given to train."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default, a GPU when there is one."""


Command = Train | Inspect | Eval
_COMMANDS: dict[str, Any] = {"train": Train, "inspect": Inspect, "eval": Eval}


def parse(argv: Sequence[str]) -> Command:
    """Raise `UsageError` for a bad command line; print help and exit for `--help` or nothing."""
    if argv and argv[0] not in (*_COMMANDS, "-h", "--help"):
        raise UsageError(f"the command is one of {', '.join(_COMMANDS)}, not {argv[0]!r}")
    with events.on_parse_error(_complain):
        return tyro.extras.subcommand_cli_from_dict(
            _COMMANDS,
            prog="amc",
            description="Prune a trained PyTorch network to a FLOPs budget.",
            args=argv or ["--help"],
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
        )


def _complain(event: events.ParseErrorEvent) -> None:
    """One line in place of tyro's box."""
    match event:
        case (
            events.MissingArgs(unrecognized_tokens=[token, *_])
            | events.UnrecognizedArgs(tokens=[token, *_])
        ):
            message = f"unknown argument {token}{_suggestion(token)}"
        case events.MissingArgs(missing_arguments=[missing, *_]):
            message = f"{missing.arg.display_name()} is required"
        case events.InvalidChoice(argument=argument, value=value, choices=choices):
            message = f"{argument.display_name()} is one of {', '.join(choices)}, not {value!r}"
        case events.BadValue(argument=argument):
            message = f"{argument.display_name()} needs a value"
        case events.InstantiationFailure(argument=None, message=message):
            pass
        case events.InstantiationFailure(argument=argument, message=reason) if argument:
            message = f"{argument.display_name()}: {reason.splitlines()[0].rstrip('.')}"
        case _:
            return
    raise UsageError(message)


def _suggestion(token: str) -> str:
    names = [option.name for owner in (Train, Options, Images) for option in fields(owner)]
    flag = token.partition("=")[0]
    close = get_close_matches(flag, [f"--{name.replace('_', '-')}" for name in names], 1, 0.75)
    return f"; did you mean {close[0]}?" if close and close != [flag] else "; see --help"
