"""Take out of a model what other tools have put in, so that its weights are plain parameters."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from amc.storage.changes import PROFILER_BUFFERS


def remove_profiler(model: nn.Module) -> None:
    """thop leaves its counters on modules that it has no rule for, and its hooks if it fails."""
    for module in model.modules():
        if module._buffers.keys() >= set(PROFILER_BUFFERS):
            for name in PROFILER_BUFFERS:
                delattr(module, name)
            for key, hook in list(module._forward_hooks.items()):
                if _home(hook).startswith("thop."):
                    del module._forward_hooks[key]


@torch.no_grad()
def fold_parametrizations(model: nn.Module) -> None:
    """Replace each parametrized, normalised or masked tensor by its value in eval mode.

    PyTorch's own functions for this change a class that copies of the module share, and overwrite
    tensors that may be tied to other layers.
    """
    for module in reversed(list(model.modules())):
        if parametrize.is_parametrized(module):
            _fold_parametrized(module)
        # A later hook may compute what an earlier one reads.
        for key, hook in reversed(list(module._forward_pre_hooks.items())):
            if isinstance(hook, WeightNorm):
                name, suffixes, value = hook.name, ["g", "v"], hook.compute_weight(module)
            elif isinstance(hook, SpectralNorm):
                name, suffixes = hook.name, ["orig", "u", "v"]
                value = hook.compute_weight(module, do_power_iteration=False)
            elif isinstance(hook, BasePruningMethod):
                name, suffixes, value = hook._tensor_name, ["orig", "mask"], hook.apply_mask(module)
            else:
                continue
            parts = [f"{name}_{suffix}" for suffix in suffixes]
            sources = [getattr(module, part) for part in parts]
            for part in (name, *parts):
                delattr(module, part)
            del module._forward_pre_hooks[key]
            _install(module, name, value, sources)


def _fold_parametrized(module: nn.Module) -> None:
    chains = module.get_submodule("parametrizations").eval()
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, chain in chains.named_children():
        _install(module, name, chain(), list(chain.parameters()))


def _install(module: nn.Module, name: str, value: Tensor, sources: list[Tensor]) -> None:
    value = value.detach().clone(memory_format=torch.contiguous_format)
    if sources:
        setattr(module, name, nn.Parameter(value, any(x.requires_grad for x in sources)))
    else:
        module.register_buffer(name, value)
    # These hooks would look in a state dict for the tensors that are gone.
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if _home(getattr(hook, "hook", hook)).startswith("torch.nn.utils."):
                del hooks[key]


def _home(hook: object) -> str:
    return getattr(hook, "__module__", None) or ""
