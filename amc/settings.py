"""What a run is asked to do. This module imports no heavy library, so `--help` stays quick."""

import math
import numbers
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral
from typing import Any, ClassVar, Literal, get_args

from amc.errors import AmcError

Agent = Literal["ddpg", "uniform", "sensitivity", "random", "ppo", "td3"]
Error = Literal["distance", "divergence", "top1", "top5", "metric"]
Ranking = Literal["surgeon", "magnitude"]
Reward = Literal["flops", "params", "mnasnet"]
RuntimeName = Literal["onnx", "torch"]
Budget = float | str | Sequence[float | str] | None

LOG_FOLDER = "checkpoints/tensorboard"
_COUNTS = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9}
UNITS = {"flops": _COUNTS, "params": _COUNTS, "latency": {"us": 1e3, "ms": 1e6, "s": 1e9}}
"""By kind of budget. Latency is counted in nanoseconds."""
LEAST_BARE_COUNT = 1000
"""A smaller number without a unit is more likely a percentage than a count."""


@dataclass(frozen=True)
class Limit:
    given: float | str
    """A fraction of the original's cost, or else the text of an amount."""
    amount: int | None = None

    @classmethod
    def read(cls, kind: str, given: object) -> "Limit":
        text = repr(float(given)) if isinstance(given, numbers.Real) else str(given).strip()
        if match := re.fullmatch(
            r"((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?) ?(%|[a-zA-Z]*)", text
        ):
            number, unit = float(match[1]), match[2]
            if unit in ("", "%") and 0 < (fraction := number / (100 if unit else 1)) < 1:
                return cls(fraction)
            if unit in UNITS[kind] and (amount := round(number * UNITS[kind][unit])):
                return cls(match[1] + unit, amount)
            if not unit and kind != "latency" and number >= LEAST_BARE_COUNT:
                return cls(str(round(number)), round(number))
        example = "a time, such as 8ms" if kind == "latency" else "a count, such as 150M"
        raise AmcError(
            f"{kind} is the fraction kept, above 0 and below 1 (0.5 or 50%), or {example}, "
            f"not {given}"
        )

    def of(self, original: int) -> int:
        """The most that a model may cost, when its original costs this much."""
        return self.amount or int(float(self.given) * original)

    @property
    def label(self) -> str:
        """For the name of a folder."""
        return str(self.given) if self.amount else f"{100 * float(self.given):g}"


@dataclass(frozen=True)
class Settings:
    """The options of `amc train` and the keywords of `amc.prune`; saved with the run."""

    VERB: ClassVar[str] = "train"

    flops: Budget = None
    """FLOPs (multiply-accumulates) to keep: 0.5, 50% or 150M. Several values give a model each.
    Without any budget, 0.5."""
    agent: Agent = "ddpg"
    """What chooses the widths."""
    episodes: int | None = None
    """Search episodes. By default, a count that follows from the model's cost."""
    recover: bool = True
    """End with a short distillation from the original."""
    time_limit: float | None = None
    """Seconds for the whole run, whose phases are planned to fit. More gives a better model."""
    error: Error | None = None
    """The error in the reward. By default the adapter's own, or else distance. The paper: top1."""
    ranking: Ranking = "surgeon"
    """How the channels of a group are ordered. The paper uses magnitude."""
    cold_start: bool = False
    """Start the agent from random actions, as the paper does."""
    seed: int = 0
    """The same seed gives the same model."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default, a GPU when there is one."""

    params: Budget = None
    """Parameters to keep: 0.5, 50% or 1.5M."""
    latency: Budget = None
    """The time that a batch may take on the runtime: 0.6, 60% or 8ms."""
    max_drop: float | None = None
    """In place of a budget: find the smallest model that loses at most this many points."""
    resolution: int | Literal["auto"] | None = None
    """Shrink the input too: its shorter side in pixels, or auto. By default it stays as it is."""
    reward: Reward = "flops"
    """-error·log(FLOPs), -error·log(params), or MnasNet's accuracy·(latency/target)^-0.07."""
    runtime: RuntimeName = "onnx"
    """What latency is measured on: ONNX Runtime on the CPU, or PyTorch on the device."""
    threads: int = 1
    """The runtime's threads."""
    batch: int = 1
    """The runtime's batch size."""
    timings: str | None = None
    """A folder of `amc probes` that was timed on another machine, for the latency budget."""
    tensorboard: str | None = None
    """A folder to log the search under."""
    workers: int | None = None
    """Share the work among this many processes on this machine, each with a GPU if it has any."""

    def __post_init__(self) -> None:
        self._tidy()
        self._check_budgets()
        _check_numbers(self, "episodes", "threads", "batch", "workers")
        side = self.resolution
        if side not in (None, "auto") and not (isinstance(side, int) and side > 0):
            raise AmcError(f"resolution is a number of pixels, such as 160, or auto, not {side}")
        check_choice("agent", self.agent, get_args(Agent))
        check_choice("error", self.error or "distance", get_args(Error))
        check_choice("ranking", self.ranking, get_args(Ranking))
        check_choice("reward", self.reward, get_args(Reward))
        check_choice("runtime", self.runtime, get_args(RuntimeName))

    def budgets(self) -> list[dict[str, Limit]]:
        """The limits of each model that the run makes, by kind. There are none under `max_drop`."""
        given = {kind: _limits(kind, getattr(self, kind)) for kind in UNITS}
        count = max(map(len, given.values()))
        return [
            {kind: each[i % len(each)] for kind, each in given.items() if each}
            for i in range(count)
        ]

    def labels(self) -> list[str]:
        """Each model's budget in a word, such as flops50."""
        words = ["-".join(k + limit.label for k, limit in each.items()) for each in self.budgets()]
        return words or [f"drop{self.max_drop:g}"]

    @property
    def label(self) -> str:
        """The end of the default name of the run's folder."""
        return self.labels()[0]

    def _tidy(self) -> None:
        """Bring budgets and paths to one form, which JSON can hold."""
        state = vars(self)
        if self.max_drop is None and all(state[kind] is None for kind in UNITS):
            state["flops"] = 0.5
        for kind in UNITS:
            values = tuple(limit.given for limit in _limits(kind, state[kind]))
            if len(set(values)) < len(values):
                raise AmcError(f"{kind} has the same value twice")
            state[kind] = values if len(values) > 1 else next(iter(values), None)
        if state["tensorboard"] is True:
            state["tensorboard"] = LOG_FOLDER
        for option in ("timings", "tensorboard"):
            state[option] = os.fspath(state[option]) if state[option] else None
        if isinstance(self.resolution, Integral):
            state["resolution"] = int(self.resolution)

    def _check_budgets(self) -> None:
        if sum(isinstance(getattr(self, kind), tuple) for kind in UNITS) > 1:
            raise AmcError("only one of flops, params and latency can have several values")
        if self.max_drop is not None:
            if not 0 < self.max_drop < 100:
                raise AmcError(f"the drop is in points, above 0 and below 100, not {self.max_drop}")
            if self.budgets():
                raise AmcError("--max-drop finds the budget itself: give one or the other")
        if self.latency is None and (self.timings or self.reward == "mnasnet"):
            option = "--timings" if self.timings else "--reward mnasnet"
            raise AmcError(f"{option} needs a --latency budget")


@dataclass(frozen=True)
class Tuning:
    """The options of `amc finetune` and the keywords of `amc.finetune`; saved with the run."""

    VERB: ClassVar[str] = "finetune"
    label: ClassVar[str] = "finetuned"

    epochs: float | None = None
    """Passes over the data. Without this or a time limit, they follow from the model's cost."""
    time_limit: float | None = None
    """Seconds for the whole command. With epochs too, whichever is reached first ends it."""
    batch_size: int | None = None
    """Samples a step, over all processes. By default 8 to 128, by the model's size and device."""
    seed: int = 0
    """The same seed gives the same model."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default, a GPU when there is one."""
    workers: int | None = None
    """Share the work among this many processes on this machine, each with a GPU if it has any."""

    def __post_init__(self) -> None:
        _check_numbers(self, "batch_size", "workers")
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise AmcError(f"epochs must be above 0, not {self.epochs}")


def _check_numbers(settings: Any, *counts: str) -> None:
    for option in counts:
        if (value := getattr(settings, option)) is not None and value < 1:
            raise AmcError(f"{option} must be at least 1, not {value}")
    if (limit := getattr(settings, "time_limit", None)) is not None and not 0 < limit < math.inf:
        raise AmcError(f"the time limit must be above 0 seconds, not {limit}")
    if not 0 <= settings.seed < 2**32:
        raise AmcError(f"the seed must be between 0 and 2**32 - 1, not {settings.seed}")


def _limits(kind: str, given: Budget) -> list[Limit]:
    if given is None:
        return []
    values = list(given) if is_several(given) else [given]  # type: ignore[arg-type]
    if not values:
        raise AmcError(f"{kind} needs a value")
    return [Limit.read(kind, value) for value in values]


def names_code(model: object) -> bool:
    """Whether a model is given as `file.py:name`."""
    return isinstance(model, str) and (".py:" in model or model.endswith(".py"))


def is_several(budget: object) -> bool:
    """Whether a budget is given as a list, of however many values."""
    return isinstance(budget, Iterable) and not isinstance(budget, str)


def check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise AmcError(f"unknown {option} {value!r}: choose from {', '.join(choices)}")


Quantizer = Literal["codebook", "ternary", "binary", "pattern", "none"]
SparsityAgent = Literal["ddpg", "sensitivity", "threshold"]

SIGNS = ("ternary", "binary", "pattern")
"""The quantizers that have a size of their own, and so need no budget."""
_BYTES = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


@dataclass(frozen=True)
class CompressSettings:
    """The options of `amc compress` and the keywords of `amc.compress`."""

    VERB: ClassVar[str] = "compress"

    size: float | str | None = None
    """The most bytes that the file may have: 500KB, or 0.1 or 10% of four bytes for each of the
    original's parameters. By default about 0.1, except for ternary, binary and pattern."""
    params: float | str | None = None
    """In place of a size, the most weights that stay nonzero: 0.01, 1% or 4k."""
    quantize: Quantizer = "codebook"
    """Weights share a few values; are -, 0 or +; are signs; are signs in k×k filters; or stay."""
    agent: SparsityAgent | None = None
    """What sets each layer's sparsity: the agent, its starting rule, or one magnitude for all.
    By default ddpg, or sensitivity where surgery follows."""
    splice: bool = True
    """Let a weight that was cut come back while retraining."""
    epochs: float | None = None
    """Passes over the data in retraining; 0 for none. By default, by the model's cost."""
    seed: int = 0
    """The same seed gives the same file."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default, a GPU when there is one."""
    workers: int | None = None
    """Share the work among this many processes on this machine, each with a GPU if it has any."""

    def __post_init__(self) -> None:
        _check_numbers(self, "workers")
        check_choice("quantizer", self.quantize, get_args(Quantizer))
        if self.agent is not None:
            check_choice("agent", self.agent, get_args(SparsityAgent))
        if self.epochs is not None and not 0 <= self.epochs < math.inf:
            raise AmcError(f"epochs must be 0 or more, not {self.epochs}")
        if self.size is not None and self.params is not None:
            raise AmcError("give --size or --params, not both")
        if self.params is not None and self.quantize in ("binary", "pattern"):
            raise AmcError(f"{self.quantize} weights are never 0: --params needs another quantizer")
        _ = self.limit

    @property
    def limit(self) -> Limit | None:
        """Of the size or of the weights, whichever was given."""
        if self.params is not None:
            return Limit.read("params", self.params)
        return None if self.size is None else _read_size(self.size)

    @property
    def label(self) -> str:
        """The target in a word or two, for the name of a file."""
        kind = "size" if self.params is None else "params"
        words = [kind + self.limit.label] if self.limit else []
        return "-".join(words + [self.quantize] * (self.quantize != "codebook" or not words))


def _read_size(given: float | str) -> Limit:
    match = re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+) ?([a-zA-Z]+)", str(given).strip())
    if match and (amount := int(Decimal(match[1]) * _BYTES.get(match[2].upper(), 0))):
        return Limit(match[1] + match[2], amount)
    try:
        return Limit.read("params", given)
    except AmcError:
        raise AmcError(
            "size is a fraction above 0 and below 1 (0.1 or 10%), or an amount, such as 500KB, "
            f"not {given}"
        ) from None
