"""Choose the traces that show all that a model does with its channels."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from amc.data import Forward
from amc.data.batches import default_forward
from amc.graph import layers
from amc.graph.capture import Program, capture
from amc.graph.rules import rule_for
from amc.graph.unrun import Boundary, Calls, run_own_forward, unread

_OUTPUT = "the model's output"
_UNTRACED = "the model's own forward, which cannot be traced, may read them"


class Programs:
    """The adapter's `forward` in both modes, and the model's own where the adapter goes round it.

    Attributes:
        followed: every trace, with the reason why its outputs stay. The adapter's eval is first.
        repeated: those that verification must repeat, each with the function that was traced.
        unrun: the tensors that the adapter never reads, each with its outermost unrun module.
        unseen: those of them that the model's own `forward` was not seen to read either.
        nearby: a trace whose outputs are what the modules around `unseen` get to see.
        runs_untraced: whether the model's own `forward` can be checked only by running it.
    """

    def __init__(self, model: nn.Module, forward: Forward, batch: Any) -> None:
        self.batch = batch
        self.followed: list[tuple[Program, str | None]] = []
        self.repeated: list[tuple[Forward, Program]] = []
        evaluation, whole = _capture_noting_whole_calls(model, forward, batch)
        evaluation.check()
        training = self._add(model, forward, evaluation)
        self.unrun = unread(model, self.traces)
        if training.error is not None and self.unrun.keys() & dict(model.named_parameters()):
            # It may want targets. That is harmless unless it has layers of its own.
            training.check()

        untraced = False
        if not whole and type(model).forward is not nn.Module.forward:
            own = capture(model, default_forward, batch, training=False)
            if not (untraced := own.error is not None):
                self._add(model, default_forward, own)
        unseen = unread(model, self.traces) if self.unrun else {}
        self.unseen = {name: top for name, top in self.unrun.items() if name in unseen}

        self.nearby, self.runs_untraced = None, False
        if self.unseen or untraced:
            self._boundary = boundary = Boundary(model, forward, batch)
        if self.unseen:
            self.nearby = boundary.program(boundary.around(self.unseen))
            self.followed.append((self.nearby, None))
        if untraced:
            calls: Calls = set()
            self.runs_untraced = run_own_forward(model, batch, calls) is None
            self._exposed = boundary.facing(calls if self.runs_untraced else calls | boundary.calls)
            if not self.runs_untraced and not self.unrun:
                # An adapter that calls every layer by itself has only spelled that `forward` out.
                self._exposed = {m for m in self._exposed if _is_a_stage(model, m[0])}
            self.followed.append((boundary.program(self._exposed), _UNTRACED))

    @property
    def traces(self) -> list[Program]:
        return [program for program, _ in self.followed]

    def expose_more(self) -> bool:
        """Suppose that the untraced `forward` reaches one call deeper, unless none is left."""
        deeper = self._boundary.called_by({None, *self._exposed}) - self._exposed
        if deeper:
            self._exposed |= deeper
            self.followed[-1] = self._boundary.program(self._exposed), _UNTRACED
        return bool(deeper)

    def _add(self, model: nn.Module, forward: Forward, evaluation: Program) -> Program:
        """Add the eval trace and, if it succeeds, a train trace. Return the train trace."""
        self.followed.append((evaluation, _OUTPUT))
        self.repeated.append((forward, evaluation))
        training = capture(model, forward, self.batch, training=True)
        if training.error is None:
            self.followed.append((training, _OUTPUT))
            if _landmarks(training) - _landmarks(evaluation):
                self.repeated.append((forward, training))
        return training


def _capture_noting_whole_calls(
    model: nn.Module, forward: Forward, batch: Any
) -> tuple[Program, bool]:
    """The eval trace, and whether it calls the model itself with no option that may skip a part."""
    plain = []

    def noting(twin: nn.Module, batch: Any) -> Any:
        inner = twin.forward

        def whole(*args: Any, **kwargs: Any) -> Any:
            plain.append(all(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))))
            return inner(*args, **kwargs)

        twin.forward = whole
        return forward(twin, batch)

    return capture(model, noting, batch, training=False), any(plain)


def _is_a_stage(model: nn.Module, name: str) -> bool:
    """Whether a module is more than one layer, and more than one step of a plain sequence."""
    sequential = type(model).forward is nn.Sequential.forward
    return not sequential and any(True for _ in model.get_submodule(name).children())


def _landmarks(program: Program) -> set[tuple[Hashable, str]]:
    """The operators, less those that dropout, stochastic depth and running statistics add."""
    return {
        (op.site, op.module)
        for op in program.ops
        if rule_for(op) is not layers.pointwise
        and any(n > 1 for value in op.outputs for n in value.shape[1:])
    }
