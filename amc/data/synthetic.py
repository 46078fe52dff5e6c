"""Images made from the model itself, for runs without data.

Each starts as a heap of random shapes, which has a photograph's edges at every scale. Its pixels
then move until every batch norm sees the statistics that it saw in training, and a classifier
recognises a class drawn at random.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from amc.data.samples import Samples
from amc.errors import AmcError
from amc.plan import CHUNK
from amc.progress import Progress
from amc.pruning.renorm import lines

if TYPE_CHECKING:
    from amc.envs.adapters import Adapter

SHAPES = 120
STEPS = 16
RATE = 0.25
CLASS_WEIGHT = 0.05


def batch_norms(model: nn.Module) -> list[Any]:
    """Those that remember their training data. Without any, there is nothing to make images from."""
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_var is not None]
    if not norms:
        raise AmcError("this model has no batch norm to synthesise images from: give --data")
    return norms


def synthesise(
    model: nn.Module, adapter: Adapter, count: int, seed: int, progress: Progress
) -> Samples:
    norms = batch_norms(model)
    channels, *size = adapter.example(None).shape[1:]
    device, generator = norms[0].running_var.device, torch.Generator().manual_seed(seed)
    # Pixels run from 0 to 1 before normalisation; where that is unknown, assume a unit spread.
    mean = torch.tensor(adapter.mean or [0.5], device=device).view(-1, 1, 1)
    std = torch.tensor(adapter.std or [0.25], device=device).view(-1, 1, 1)
    mismatches: list[Tensor] = []

    def compare(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        x = lines(inputs[0]).movedim(1, -1).flatten(0, -2)
        if len(x) > CHUNK:
            spread = (norm.running_var + norm.eps).sqrt()
            found = x.mean(0)
            found_spread = ((x - found).square().mean(0) + norm.eps).sqrt()
            errors = torch.cat([found - norm.running_mean, found_spread - spread]) / spread.repeat(
                2
            )
            mismatches.append(F.huber_loss(errors, torch.zeros_like(errors)).add(1e-12).sqrt())

    batches = []
    hooks = [norm.register_forward_pre_hook(compare) for norm in norms]
    try:
        for _ in progress.track(range(count // CHUNK), "synthesise"):
            pixels = shapes(CHUNK, channels, size, generator).to(device).requires_grad_()
            draws = torch.rand(CHUNK, generator=generator).to(device)
            optimizer = torch.optim.Adam([pixels], RATE / 4, betas=(0.5, 0.9))
            for _ in range(STEPS):
                mismatches.clear()
                with torch.enable_grad():
                    outputs = adapter.forward(model, (pixels - mean) / std)
                    loss = sum(mismatches, 0 * pixels.mean()) / max(len(mismatches), 1)
                    if adapter.is_logits(outputs):
                        classes = (draws * outputs.shape[1]).long()
                        loss = loss + CLASS_WEIGHT * F.cross_entropy(outputs, classes)
                    (pixels.grad,) = torch.autograd.grad(loss, pixels)
                optimizer.step()
                pixels.data.clamp_(0, 1)
            batches.append(((pixels.detach() - mean) / std).cpu())
    finally:
        for hook in hooks:
            hook.remove()
    return Samples.of(torch.cat(batches))


def shapes(count: int, channels: int, size: list[int], generator: torch.Generator) -> Tensor:
    """Overlapping ellipses, large ones first, in colours that are mostly grey; pixels in [0, 1]."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(SHAPES, count, *shape, 1, 1, generator=generator)

    y = torch.linspace(0, 1, size[0]).view(-1, 1)
    x = torch.linspace(0, 1, size[1])
    colours = 0.65 * uniform(1) + 0.35 * uniform(channels)
    radii = torch.logspace(0, -1.7, SHAPES).view(-1, 1, 1, 1, 1) * (0.2 + 0.8 * uniform(2))
    images = colours[0].expand(-1, -1, *size)
    for colour, centre, radius, shear in zip(colours, uniform(2), radii, uniform(), strict=True):
        dy, dx = y - centre[:, 0], x - centre[:, 1]
        inside = (dy / radius[:, 0]) ** 2 + ((dx + (2 * shear - 1) * dy) / radius[:, 1]) ** 2 < 1
        images = torch.where(inside[:, None], colour, images)
    return images.contiguous()
