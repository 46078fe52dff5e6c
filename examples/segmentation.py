"""Prune a small U-Net, scored by mean intersection over union.

    python examples/segmentation.py
    amc train --model examples/segmentation.py:SegmentationAdapter --flops 0.5

The network trains for a few seconds on generated shapes, so nothing is downloaded.
"""

import torch
from torch import nn
from torch.nn import functional as F

import amc

CLASSES = 3  # background, disc, square
SIZE = 24


def shapes(count, seed):
    """Noisy images of a reddish disc and a bluish square, and the class of every pixel."""
    generator = torch.Generator().manual_seed(seed)
    grid = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)).view(SIZE, SIZE, 2)
    masks = torch.zeros(count, SIZE, SIZE, dtype=torch.long)
    for label, norm in ((1, 2), (2, torch.inf)):
        centre = 4 + (SIZE - 8) * torch.rand(count, 1, 1, 2, generator=generator)
        radius = 3 + 3 * torch.rand(count, 1, 1, generator=generator)
        masks[(grid - centre).norm(norm, dim=-1) < radius] = label
    colours = torch.tensor([[0.0, 0.0, 0.0], [1.0, 0.5, 0.0], [0.0, 0.5, 1.0]])
    noise = torch.randn(count, 3, SIZE, SIZE, generator=generator)
    return colours[masks].permute(0, 3, 1, 2) + 0.6 * noise, masks


def block(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = block(3, 16)
        self.down = nn.Sequential(block(16, 32, stride=2), block(32, 32))
        self.up = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.merge = block(32, 16)
        self.head = nn.Conv2d(16, CLASSES, 1)

    def forward(self, images):
        skip = self.stem(images)
        return self.head(self.merge(torch.cat([skip, self.up(self.down(skip))], dim=1)))


class SegmentationAdapter(amc.Adapter):
    metric = "mIoU"

    def build(self):
        """Yours would load a checkpoint. This one trains, to the same weights every time."""
        torch.manual_seed(0)
        model = UNet()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for step in range(60):
            images, masks = shapes(8, seed=100 + step)
            optimizer.zero_grad()
            F.cross_entropy(model(images), masks).backward()
            optimizer.step()
        return model.eval()

    def data(self):
        return shapes(256, seed=0)

    def divergence(self, outputs, reference):
        """KL divergence at each pixel, which suits class scores better than squared error."""
        log_q, log_p = outputs.log_softmax(1), reference.log_softmax(1)
        return (log_p.exp() * (log_p - log_q)).sum(1).mean((1, 2)).clamp_min(0)

    def score(self, results):
        confusion = torch.zeros(CLASSES, CLASSES)
        for outputs, (_, masks) in results:
            pairs = (masks * CLASSES + outputs.argmax(1)).flatten().cpu()
            confusion += pairs.bincount(minlength=CLASSES**2).view(CLASSES, CLASSES)
        overlap = confusion.diagonal()
        return (overlap / (confusion.sum(0) + confusion.sum(1) - overlap)).nanmean().item()


if __name__ == "__main__":
    adapter, test = SegmentationAdapter(), shapes(128, seed=1)
    result = amc.prune(adapter, flops=0.5, episodes=20)
    with torch.no_grad():
        for name, model in (("original", result.original), ("pruned", result.model)):
            print(f"{name}: mIoU {adapter.score([(model.cpu()(test[0]), test)]):.3f}")
