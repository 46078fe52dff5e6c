"""The facts about channels that the operator rules collect.

Each index along each dimension of a weight gets an id. The rules carry these ids through the
trace, one short array for each dimension of each tensor, and note what they imply.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from amc.graph.capture import Op, Program, Value
from amc.graph.channels import Ids, Layer
from amc.graph.slicing import Dim


@dataclass(frozen=True)
class Term:
    """Multiply-accumulates a sample, proportional to the length of each of `dims`."""

    flops: float
    dims: list[Ids]


def enclosing(name: str) -> list[str]:
    """A name, and those of the modules that it is in, from the inside out."""
    return [name, *enclosing(name.rpartition(".")[0])] if name else [""]


class Flow:
    """What must go together, what must stay, and what must stay in proportion."""

    def __init__(self, model: nn.Module, programs: list[Program], doubts: Counter[Hashable]):
        self.modules = dict(model.named_modules())
        self.parameters = dict(model.named_parameters())
        self.doubts = doubts
        """How many readings of each operator site have proved wrong."""
        self.readings: dict[Hashable, int] = {}
        """How many readings a site has, where that is more than one."""
        self.guesses: dict[Hashable, list[Ids]] = {}
        """The channels at sites where another reading might leave more of them free."""
        self.outputs = {value for program in programs for value in program.outputs}
        self.ops = [op for program in programs for op in program.ops]
        self.readers: dict[Value | str, list[Op]] = {}
        for op in self.ops:
            for value in op.inputs:
                self.readers.setdefault(value.tensor or value, []).append(op)

        self.counting = True
        """Whether the program being followed is the one whose cost counts."""
        self.count = 0
        self.dims: dict[Value | str, list[Dim]] = {}
        """The ids along each dimension of each tensor. A parameter or buffer goes by its name."""
        self.ties: list[tuple[Ids, Ids]] = []
        self.frozen: list[tuple[Ids, str]] = []
        self.balanced: list[tuple[Ids, str]] = []
        self.attributes: dict[tuple[str, str], list[Dim]] = {}
        """For (module, attribute), what the integer counts, or each integer in the sequence."""
        self.arguments: dict[tuple[Op, str], Ids] = {}
        """Operator arguments that count channels, and that no shape gives away."""
        self.layers: dict[str, Layer] = {}
        self.plain: dict[str, bool] = {}
        """Whether a weight serves one layer and nothing else."""
        self.terms: list[Term] = []
        self.uncounted = False
        """Whether an operator without a rule ran, which may have FLOPs of its own."""

    def __getitem__(self, value: Value) -> list[Dim]:
        key = value.tensor or value
        if key not in self.dims:
            self.dims[key] = [self.open(n) if value.tensor else None for n in value.shape]
        return list(self.dims[key])

    def __setitem__(self, value: Value, dims: Sequence[Dim]) -> None:
        # A dimension of one index may be broadcast, so it says nothing about its partners.
        pairs = list(zip(dims, value.shape, strict=True))
        self.freeze([dim for dim, n in pairs if n == 1], "a single channel")
        self.dims[value.tensor or value] = [None if n == 1 else dim for dim, n in pairs]

    def fresh(self, n: int) -> Ids:
        """New ids, tied to nothing."""
        self.count += n
        return np.arange(self.count - n, self.count)

    def open(self, n: int) -> Dim:
        """A dimension that takes its length from whatever it gets tied to."""
        return self.fresh(n) if n > 1 else None

    def fixed(self, n: int, reason: str) -> Ids:
        """New ids that must stay."""
        ids = self.fresh(n)
        self.freeze([ids], reason)
        return ids

    def freeze(self, dims: Iterable[Dim], reason: str) -> None:
        """Keep these channels."""
        self.frozen += [(dim, reason) for dim in dims if dim is not None]

    def freeze_all(self, values: Iterable[Value], reason: str) -> None:
        """Keep the shapes of these tensors."""
        self.freeze((dim for value in values for dim in self[value]), reason)

    def tie(self, dims: Sequence[Dim], op: Op) -> Dim:
        """Make these dimensions lose the same indices, and return the one that they share."""
        known = [dim for dim in dims if dim is not None]
        if len(known) < len(dims):
            self.freeze(known, f"{op} joins them to a tensor of fixed size")
        elif known:
            self.ties += [(known[0], dim) for dim in known[1:] if dim is not known[0]]
            return known[0]
        return None

    def balance(self, dim: Dim, parts: int, op: Op) -> None:
        """Each of these equal parts of a dimension must keep equally many."""
        if dim is not None and parts > 1:
            self.balanced.append((dim.reshape(parts, -1), f"{op} needs {parts} equal parts"))

    def reading(self, op: Op, count: int) -> int:
        """Which of a rule's `count` readings of `op` to use: the first not yet proved wrong."""
        self.readings[op.site] = max(count, self.readings.get(op.site, 1))
        return min(self.doubts[op.site], count - 1)

    def bind(
        self, op: Op, dim: Dim, names: Iterable[str] | None = None, module: str | None = None
    ) -> bool:
        """Let a module's integer attributes that equal the length of `dim` follow it."""
        if dim is None:
            return False
        module = op.module if module is None else module
        state = vars(self.modules[module])
        found = [n for n in names or state if type(state.get(n)) is int and state[n] == dim.size]
        for name in found:
            self._follow(op, (module, name), [dim])
        return bool(found)

    def bind_sequence(self, op: Op, dims: list[Dim], sizes: Sequence[int]) -> bool:
        """Let a module's attributes that list all of `sizes` follow `dims`."""
        found = [
            name
            for name, value in vars(self.modules[op.module]).items()
            if isinstance(value, list | tuple)
            and all(type(n) is int for n in value)
            and list(value) == list(sizes)
        ]
        for name in found:
            self._follow(op, (op.module, name), dims)
        return bool(found)

    def work(self, flops: int, dims: Iterable[Dim]) -> int:
        """Count an operator's multiply-accumulates on the two samples, and return those of one."""
        if not self.counting:
            return 0
        self.terms.append(Term(flops / 2, [dim for dim in dims if dim is not None]))
        return flops // 2

    def _follow(self, op: Op, key: tuple[str, str], dims: list[Dim]) -> None:
        for old, new in zip(self.attributes.setdefault(key, dims), dims, strict=True):
            if old is None or new is None:
                self.tie([old, new], op)
            elif old is not new:
                self.balance(np.concatenate([old, new]), 2, op)
