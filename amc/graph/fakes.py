"""Run a model on fake tensors, which have shapes and no values.

Whatever follows from the inputs, the weights or a random draw is fake. Constants are computed for
real, so that a table which a `forward` leaves in a global cache is still a table afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
"""The types of a number that depends on the data."""
# These reach a tensor's memory without an operator.
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


class Fakes(TorchFunctionMode):
    """The fake tensors of one trace, and what is known of the real ones that it meets."""

    def __init__(self) -> None:
        # This takes seconds to import, which opening a checkpoint should not wait for.
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        super().__init__()
        self.mode = FakeTensorMode(
            shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True
        )
        self.made: set[torch.UntypedStorage] = set()
        """The memory of the constants that the trace computed. It may write to no other."""
        self.stale: set[torch.UntypedStorage] = set()
        """Real memory whose values are out of date, since a write to it was only faked."""

    def like(self, tensor: Tensor) -> Tensor:
        """A fake that stands for `tensor`."""
        if not _is_plain(tensor):
            return self.mode.from_tensor(tensor.detach())
        # `from_tensor` would take four times as long, to copy autograd's state and aliasing.
        with no_dispatch():
            shape, strides = tensor.shape, tensor.stride()
            meta = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
        fake = FakeTensor(self.mode, meta, tensor.device)
        vars(fake)["_is_param"] = isinstance(tensor, nn.Parameter)
        return fake

    @contextmanager
    def running(self) -> Iterator[None]:
        """In this context, a dispatch mode sees the operators that `torch.export` would record."""
        from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
        from torch._export.utils import _compiling_state_context

        # Export's two turn off fused fast paths and checks of values, and let data give an index.
        with (
            torch.no_grad(),
            _autograd(False),
            self.mode,
            _compiling_state_context(),
            _NonStrictTorchFunctionHandler(),
            self,
        ):
            yield

    def is_constant(self, leaf: Any) -> bool:
        """Whether the value of an argument is known."""
        if isinstance(leaf, Tensor):
            return _is_plain(leaf) and leaf.untyped_storage() not in self.stale
        return not isinstance(leaf, SYMBOLS)

    def run(self, func: Any, args: Any, kwargs: Any, leaves: list[Any], written: list[Any]) -> Any:
        """Call an operator whose arguments are `leaves`, of which it changes `written`."""
        real = {x.untyped_storage() for x in leaves if _is_plain(x)}
        targets = {x.untyped_storage() for x in written if _is_plain(x)}
        tags = getattr(func, "tags", None)
        if tags is None or torch.Tag.nondeterministic_seeded in tags or not targets <= self.made:
            computed = False
        elif torch.Tag.inplace_view in tags:  # such as `unsqueeze_`, which reads no values
            computed = bool(targets)
        else:
            computed = all(map(self.is_constant, leaves))
        if computed:
            if func is torch.ops.aten.lift_fresh.default:  # it may share a NumPy array's memory
                func = torch.ops.aten.lift_fresh_copy.default
            with unset_fake_temporarily():
                result = func(*args, **kwargs)
            self.made |= {x.untyped_storage() for x in tree_leaves(result) if _is_plain(x)} - real
            return result
        self.stale |= targets
        if real and torch.Tag.inplace_view not in (tags or ()):
            # Left to itself, the mode carries out `real.mul_(2)`.
            args, kwargs = tree_map_only(_is_plain, self.like, (args, kwargs))
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _READERS and _is_plain(args[0]) and not self.is_constant(args[0]):
            return getattr(self.like(args[0]), func.__name__)(*args[1:], **kwargs)
        if func is Tensor.__getitem__:  # torch 2.11 cannot trace a scalar tensor as an index
            args = args[0], tree_map_only(_is_fake_index, Tensor.item, args[1])
        if func == _SET_DATA and (_is_plain(args[0]) or args[0].shape == args[1].shape):
            with _autograd(False):
                return args[0].copy_(args[1])
        # No fake requires a gradient unless the model itself asks for one.
        leaves = tree_leaves((args, kwargs)) if torch.is_grad_enabled() else []
        with _autograd(any(isinstance(x, Tensor) and x.requires_grad for x in leaves)):
            return func(*args, **kwargs)


def _is_plain(leaf: Any) -> bool:
    return type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided


def _is_fake_index(leaf: Any) -> bool:
    return isinstance(leaf, FakeTensor) and leaf.ndim == 0 and leaf.dtype == torch.int64


def _autograd(enabled: bool) -> Any:
    """Autograd is what breaks operators such as `linear` into smaller ones, even in `no_grad`."""
    key = torch._C.DispatchKey.AutogradFunctionality
    return torch._C._SetExcludeDispatchKeyGuard(key, not enabled)
