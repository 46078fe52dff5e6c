"""What `amc compress` is asked to do. This module imports no heavy library."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, get_args

from amc.errors import AmcError
from amc.limits import Limit
from amc.settings import check_choice, check_seed

Quantizer = Literal["codebook", "ternary", "binary", "pattern", "none"]
SparsityAgent = Literal["ddpg", "sensitivity", "threshold"]

SIGNS = ("ternary", "binary", "pattern")
"""The quantizers that have a size of their own, and so need no budget."""
UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


@dataclass(frozen=True)
class CompressSettings:
    """The options of `amc compress` and the keywords of `amc.compress`."""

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

    def __post_init__(self) -> None:
        check_choice("quantizer", self.quantize, get_args(Quantizer))
        if self.agent is not None:
            check_choice("agent", self.agent, get_args(SparsityAgent))
        check_seed(self.seed)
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
    if match and (amount := int(Decimal(match[1]) * UNITS.get(match[2].upper(), 0))):
        return Limit(match[1] + match[2], amount)
    try:
        return Limit.read("params", given)
    except AmcError:
        raise AmcError(
            "size is a fraction above 0 and below 1 (0.1 or 10%), or an amount, such as 500KB, "
            f"not {given}"
        ) from None
