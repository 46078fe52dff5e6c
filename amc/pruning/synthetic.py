"""Images made from the model itself, for runs without data.

Each starts as a random scene. Its pixels then move a little, so that every batch norm sees the
statistics that it saw in training, and a classifier leans towards a class drawn at random. Moving
them further does not help: the images come to suit the original alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from amc import parallel
from amc.data.samples import CHUNK
from amc.data.scenes import scenes
from amc.envs.adapters import Adapter
from amc.errors import AmcError
from amc.progress import Progress
from amc.pruning.batch_norm import lines

STEPS = 8
PASSES = 4 * STEPS
"""Making an image takes as long as this many passes through the model."""
LEARNING_RATE = 0.01
SCALES = (1, 2, 4)
"""The change to an image is a sum of changes at these coarsenesses."""
CLASS_WEIGHT = 0.003


def batch_norms(model: nn.Module) -> list[Any]:
    """Those that remember their training data. Without any, no images can be made."""
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_var is not None]
    if all(isinstance(norm, nn.BatchNorm1d | nn.BatchNorm3d) for norm in norms):
        raise AmcError("this model has no 2-D batch norm to synthesise images from: give --data")
    return norms


def synthesise(
    model: nn.Module, adapter: Adapter, count: int, seed: int, progress: Progress
) -> Tensor:
    norms = batch_norms(model)
    channels, *size = adapter.example(None).shape[1:]
    device, generator = (
        norms[0].running_var.device,
        torch.Generator().manual_seed(seed + parallel.rank()),
    )
    # Pixels run from 0 to 1 before normalisation; where that is unknown, aim at a unit spread.
    mean = torch.tensor(adapter.mean or [0.45], device=device).view(-1, 1, 1)
    std = torch.tensor(adapter.std or [0.25], device=device).view(-1, 1, 1)
    mismatches: list[Tensor] = []

    @torch.enable_grad()
    def refine(start: Tensor, draws: Tensor) -> Tensor:
        shapes = [(CHUNK, channels, *(-(-side // scale) for side in size)) for scale in SCALES]
        changes = [start.new_zeros(shape, requires_grad=True) for shape in shapes]

        def render() -> Tensor:
            pixels = sum((F.interpolate(x, size, mode="bilinear") for x in changes), start)
            return (pixels.clamp(0, 1) - mean) / std

        optimizer = torch.optim.Adam(changes, LEARNING_RATE, betas=(0.5, 0.9))
        for step in range(STEPS):
            # Shifts and flips keep the changes from becoming noise that only fits one grid.
            shift = torch.randint(-8, 9, (2,), generator=generator).tolist()
            images = render().roll(shift, (2, 3))
            mismatches.clear()
            outputs = adapter.forward(model, images.flip(3) if step % 2 else images)
            loss = torch.stack(mismatches).mean()
            if adapter.is_logits(outputs):
                classes = (draws * outputs.shape[1]).long()
                loss = loss + CLASS_WEIGHT * F.cross_entropy(outputs, classes)
            optimizer.zero_grad()
            loss.backward(inputs=changes)
            optimizer.step()
        return render().detach().cpu()

    def compare(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        mismatches.append(_mismatch(norm, inputs[0]))

    def make(_: int) -> Tensor:
        start = scenes(CHUNK, channels, size, generator).to(device)
        return refine(start, torch.rand(CHUNK, generator=generator).to(device))

    hooks = [norm.register_forward_pre_hook(compare) for norm in norms]
    try:
        batches = parallel.map(make, range(count // CHUNK), progress.of("synthesise"))
    finally:
        for hook in hooks:
            hook.remove()
    return torch.cat(batches).contiguous()


def _mismatch(norm: Any, x: Tensor) -> Tensor:
    """How far the channels' means and spreads are from those in training, relatively."""
    if x.numel() <= CHUNK * x.shape[1]:
        return x.new_zeros(())  # one value an image says too little
    x = lines(x).movedim(1, -1).flatten(0, -2)
    mean, trained = x.mean(0), (norm.running_var + norm.eps).sqrt()
    spread = ((x - mean).square().mean(0) + norm.eps).sqrt()
    return torch.cat([mean - norm.running_mean, spread - trained]).norm() / trained.norm()
