"""Whether a sliced model computes what it should, judged without looking at the pruner's graph.

A sliced model must equal the original with the removed channels' outgoing weights zeroed. Which
weights were removed is read off their values, all distinct. Where a norm takes statistics across
channels, those change with the channels, so the original is given the sliced model's.
"""

import copy
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

STATISTICS = {"mean", "var", "std", "var_mean", "std_mean"}


def randomize(model, inputs):
    """In place: float64, no two weights equal, none zero, and running statistics that fit."""
    generator = torch.Generator().manual_seed(0)
    model.double()
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
            if weight.ndim > 1 and min(weight.shape[:2]) > 1:
                weight.copy_(noise * weight[0].numel() ** -0.5)
            else:
                weight.add_(noise * 0.2)
    return fit_statistics(model, inputs.double())


def fit_statistics(model, inputs):
    """In place: batch norm's running statistics become those of `inputs`; eval mode."""
    model.eval()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    with torch.no_grad():
        model(inputs)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    return model.eval()


def random_keep(graph, seed):
    """A legal policy, and a random choice of bundles for it."""
    rng = np.random.default_rng(seed)
    widths = [rng.choice(group.widths) for group in graph.groups]
    keep = np.zeros(graph.bundles, bool)
    for group, width in zip(graph.groups, widths, strict=True):
        keep[rng.permuted(group.bundles, axis=1)[:, : width // len(group.bundles)]] = True
    return widths, keep


def discrepancy(model, pruned, inputs):
    """The largest relative difference between `pruned` and the oracle, in the mode they are in."""
    with torch.no_grad():
        oracle = _silenced(model, pruned)
        with _Statistics() as recorded:
            found = tree_leaves(pruned(inputs))
        with _Statistics(replay=recorded.results):
            expected = tree_leaves(oracle(inputs))
    errors = [
        float((a - b).abs().max() / b.abs().max()) if a.shape == b.shape else np.inf
        for a, b in zip(found, expected, strict=True)
        if b is not None
    ]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def _silenced(model, pruned):
    oracle = copy.deepcopy(model)
    small = dict(pruned.named_parameters())
    for name, weight in oracle.named_parameters():
        if not name.endswith("weight") or weight.ndim < 2 or weight.shape == small[name].shape:
            continue
        transposed = getattr(oracle.get_submodule(name.rpartition(".")[0]), "transposed", False)
        left = list(small[name].flatten(1))[::-1]
        for row in weight.view(len(weight), -1):
            if not left or left[-1][0] not in row:
                if transposed:  # its rows are its inputs
                    row.zero_()
            elif len(kept := left.pop()) < len(row) and not transposed:
                row[~torch.isin(row, kept)] = 0
    return oracle


class _Statistics(TorchFunctionMode):
    """Record means and variances, or replay those that were taken over fewer channels."""

    def __init__(self, replay=None):
        super().__init__()
        self.results = []
        self.replay = replay and iter(replay)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (F.layer_norm, torch.layer_norm):
            return self.layer_norm(*args, **kwargs)
        if function is F.group_norm:
            return self.group_norm(*args, **kwargs)
        if function is F.rms_norm:
            return self.rms_norm(*args, **kwargs)
        result = function(*args, **kwargs)
        return self.share(args[0], result) if function.__name__ in STATISTICS else result

    def share(self, x, result):
        shape = tree_leaves(result)[0].shape
        self.results.append((x.shape, shape, result))
        if self.replay:
            other_input, other_shape, other = next(self.replay)
            if other_shape == shape and other_input != x.shape:
                return other
        return result

    def layer_norm(self, x, normalized_shape, weight=None, bias=None, eps=1e-5):
        dims = tuple(range(-len(normalized_shape), 0))
        var, mean = self.share(x, torch.var_mean(x, dims, correction=0, keepdim=True))
        x = (x - mean) / (var + eps).sqrt()
        return x * (1 if weight is None else weight) + (0 if bias is None else bias)

    def rms_norm(self, x, normalized_shape, weight=None, eps=None):
        dims = tuple(range(-len(normalized_shape), 0))
        square = self.share(x, x.square().mean(dims, keepdim=True))
        return x / (square + (eps or 0)).sqrt() * (1 if weight is None else weight)

    def group_norm(self, x, num_groups, weight=None, bias=None, eps=1e-5):
        groups = x.reshape(len(x), num_groups, -1)
        x = self.layer_norm(groups, groups.shape[-1:], eps=eps).view(x.shape).movedim(1, -1)
        x = x * (1 if weight is None else weight) + (0 if bias is None else bias)
        return x.movedim(-1, 1)


def simulate(model, x, block=1):
    """Seconds on a device that pads channels to a block, from the shapes in a real forward pass."""
    nanoseconds = []

    def hook(module, inputs, output):
        a, b = (math.ceil(t.shape[1] / block) * block for t in (inputs[0], output))
        before, after = inputs[0][0, 0].numel(), output[0, 0].numel()
        time = 2000 + 0.2 * (a * before + b * after)
        if isinstance(module, nn.Conv2d | nn.Linear):
            depthwise = getattr(module, "groups", 1) > 1
            weights = b * (1 if depthwise else a) * module.weight[0, 0].numel()
            time += weights * (after * (0.9 if depthwise else 0.1) + 0.3)
        nanoseconds.append(time)

    model = copy.deepcopy(model).eval()
    for module in model.modules():
        if not list(module.children()) and not isinstance(module, nn.Identity | nn.Flatten):
            module.register_forward_hook(hook)
    with torch.no_grad():
        model(x)
    return sum(nanoseconds) / 1e9
