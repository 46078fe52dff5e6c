"""Random pictures with some of the statistics of photographs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

SHAPES = 48
TEXTURES = 12
CHROMA = ((1.0, -0.25), (0.0, 0.4), (-1.0, -0.25))
"""Red, green and blue along the two ways that colours vary: warm to cool, and green to purple."""


def scenes(count: int, channels: int, size: Sequence[int], generator: torch.Generator) -> Tensor:
    """Heaps of shaded, textured shapes, with pixels in [0, 1].

    Photographs differ as much from each other as they do within. So each picture draws its own
    palette, clutter and contrast, and each shape its own form, sharpness and texture.
    """

    def uniform(*shape: int) -> Tensor:
        return torch.rand(count, *shape, 1, 1, generator=generator)

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, 1, 1, generator=generator)

    def chroma() -> Tensor:
        if channels != 3:
            return 0.5 * normal(channels)
        return (normal(1, 2) * torch.tensor(CHROMA).view(3, 2, 1, 1)).sum(2)

    y, x = torch.linspace(0, 1, size[0]).view(-1, 1), torch.linspace(0, 1, size[1])
    textures = _textures(size, generator)
    tint, clutter, contrast = 0.09 * chroma(), 0.25 ** uniform(1), 0.5 + 0.7 * uniform(1)
    images = torch.zeros(count, channels, *size)
    for i in range(SHAPES):
        angle = math.pi * uniform(1) * (uniform(1) < 0.6)  # the rest are upright
        dy, dx = y - uniform(1), x - uniform(1)
        u, v = dy * angle.cos() + dx * angle.sin(), dx * angle.cos() - dy * angle.sin()
        radii = 0.05 ** (i / SHAPES) * 0.1 ** uniform(2)
        texture = textures[torch.randint(TEXTURES, (count,), generator=generator)]
        texture = texture.roll(torch.randint(max(size), (2,), generator=generator).tolist(), (2, 3))
        a, b = u.abs() / radii[:, :1], v.abs() / radii[:, 1:]
        reach = torch.where(uniform(1) < 0.4, torch.maximum(a, b), torch.hypot(a, b))
        reach = reach + 0.1 * uniform(1) ** 3 * texture
        blur = 1.5 * 12 ** uniform(1) ** 2 / max(size)
        cover = ((1 - reach) * radii.amin(1, keepdim=True) / blur + 0.5).clamp(0, 1)
        shade = uniform(1) - 0.5 + 0.4 * normal(1) * u + 0.15 * uniform(1) ** 2 * texture
        colour = 0.45 + tint + contrast * (shade + 0.3 * uniform(1) ** 2 * chroma())
        images.lerp_(colour, cover * (uniform(1) < clutter) if i else 1.0)
    return images.clamp_(0, 1)


def _textures(size: Sequence[int], generator: torch.Generator) -> Tensor:
    """Noise of unit spread, whose grain and direction vary: (TEXTURES, 1, height, width)."""
    slope, stretch = torch.rand(2, TEXTURES, 1, 1, 1, generator=generator)
    fy, fx = torch.fft.fftfreq(size[0]).view(-1, 1), torch.fft.rfftfreq(size[1])
    frequency = torch.hypot(fy * 16 ** (stretch - 0.5), fx) + 0.02
    noise = torch.fft.rfft2(torch.randn(TEXTURES, 1, *size, generator=generator))
    textures = torch.fft.irfft2(noise / frequency ** (0.7 + 1.3 * slope), size)
    return textures / textures.std((2, 3), keepdim=True)
