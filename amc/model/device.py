"""Where and how models run: the device and the memory layout."""

import ctypes
import gc
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from amc.data.seeding import seeded
from amc.errors import AmcError
from amc.graph.copying import clone, move


def pick_device(name: str | None) -> torch.device:
    """The named device, or by default a CUDA GPU when there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise AmcError(f"unknown device {name!r}: use cpu, cuda, cuda:N or mps") from None
    found = torch.accelerator.current_accelerator(check_available=True)
    if device.type != "cpu" and (
        found is None
        or found.type != device.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise AmcError(f"this machine has no device {name!r}")
    return device


@contextmanager
def working(seed: int, device: str | None = None) -> Iterator[None]:
    """The state that a run works in: seeded, without gradients. The caller's comes back after."""
    if torch.cuda.is_available():
        torch.cuda.init()  # until then its generators have no state that could be put back
    target = pick_device(device)
    with (
        seeded(seed),
        torch.inference_mode(False),
        torch.no_grad(),
        _in_float32(target),
        _warm_memory(),
        _brief_collections(),
        ExitStack() as on_cuda,
    ):
        if target.type == "cuda":
            on_cuda.enter_context(torch.cuda.device(target))  # NCCL and `x.cuda()` go by this
            on_cuda.enter_context(_repeatable_cuda(seed))
            on_cuda.enter_context(_differentiable_rnns())
        yield


def fast(
    model: nn.Module, device: torch.device | str, run: Callable[[nn.Module], object] | None = None
) -> nn.Module:
    """Move `model` to `device`, with 2-D convolutions in channels-last format if `run` allows it.

    That format is several times as fast on a CPU, but a model that calls `view` on a feature map
    cannot use it.
    """
    set_format(move(model, device), torch.channels_last)
    if run is not None:
        try:
            with torch.no_grad():
                run(model)
        except RuntimeError:
            set_format(model, torch.contiguous_format)
    return model


def portable(model: nn.Module) -> nn.Module:
    """A copy on the CPU, in float32, in eval mode, and in the layout that every operator takes."""
    twin = move(clone(model), "cpu").float().eval().requires_grad_(False)
    set_format(twin, torch.contiguous_format)
    return twin


def release_memory() -> None:
    """Return the blocks that a run has freed. Large weights cannot reuse them, so they add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def set_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    """Unlike `Module.to`, leave all but 4-D parameters alone: it refuses 5-D ones."""
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.clone(memory_format=memory_format)


def restore_like(model: nn.Module, original: nn.Module) -> nn.Module:
    """Give `model` back the original's device, frozen parameters and plain layout."""
    theirs = dict(original.named_parameters()) | dict(original.named_buffers())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        like = theirs.get(name, tensor)
        tensor.data = tensor.data.to(like.device).clone(memory_format=torch.contiguous_format)
        tensor.requires_grad_(like.requires_grad).grad = None
    states = {path: vars(module) for path, module in original.named_modules()}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if torch.is_tensor(value) and torch.is_tensor(was := states.get(path, {}).get(name)):
                vars(module)[name] = value.to(was.device)
    return model.eval()


@contextmanager
def _in_float32(device: torch.device) -> Iterator[None]:
    """Turn off the caller's autocast, and autocast's cache of weights.

    That cache is cleared only when the outermost block ends. Inside this one, training in bfloat16
    would go on using the weights of its first step. Inner blocks inherit the setting.
    """
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False, cache_enabled=False),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def _repeatable_cuda(seed: int) -> Iterator[None]:
    """By default, a GPU's kernels add up gradients in whatever order their threads finish."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.cuda.manual_seed_all(seed)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def _differentiable_rnns() -> Iterator[None]:
    """cuDNN's RNNs have no backward in eval mode, so those that may need one run without cuDNN.

    The hooks are global, to reach every copy of a model and blocks that run again in the backward.
    """
    cudnn, enabled = torch.backends.cudnn, torch.backends.cudnn.enabled

    def before(module: nn.Module, _inputs: object) -> None:
        nonlocal enabled
        if isinstance(module, nn.RNNBase):
            enabled = cudnn.enabled
            cudnn.enabled = enabled and (module.training or not torch.is_grad_enabled())

    def after(module: nn.Module, _inputs: object, _outputs: object) -> None:
        if isinstance(module, nn.RNNBase):
            cudnn.enabled = enabled

    with (
        register_module_forward_pre_hook(before),
        register_module_forward_hook(after, always_call=True),
    ):
        try:
            yield
        finally:
            cudnn.enabled = enabled  # no hook is called on Ctrl-C


@contextmanager
def _warm_memory() -> Iterator[None]:
    """Stop glibc from handing each activation back to the system, only to fault it in again for
    the next batch: that can take a third of a forward pass."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    libc.mallopt(mmap_threshold, 32 << 20)
    libc.mallopt(mmap_threshold, 128 << 20)  # older versions refuse this much
    libc.mallopt(trim_threshold, 1 << 30)
    try:
        yield
    finally:
        # The values that glibc reaches by itself, once it has freed a large block.
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 64 << 20)
        release_memory()


@contextmanager
def _brief_collections() -> Iterator[None]:
    """Keep the garbage collector from walking through all of PyTorch, which takes a quarter of a
    second each time and holds up every other process too."""
    ours = not gc.get_freeze_count()
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()
