"""The model that the stored version 1 files were made from, and inputs for it."""

import torch
from torch import nn

INPUTS = torch.linspace(-1, 1, 2 * 3 * 4 * 4).view(2, 3, 4, 4)


class Net(nn.Module):
    """One of everything that a state dict alone would lose. The fixture depends on this class."""

    def __init__(self, width=6, bias=False):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 1, bias=bias)
        self.bn = nn.BatchNorm2d(width)
        self.register_buffer("gain", torch.rand(width), persistent=False)
        self.shift = torch.rand(width)
        self.norm = nn.LayerNorm(width)
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.splits = [width // 2, width // 2]
        self.sizes = {0: (width, float("inf"))}
        self.head = nn.Linear(width // 2, 2)
        self.head.bias.requires_grad_(False)

    def forward(self, x):
        x = self.bn(self.conv(x)).mean((2, 3)) * self.gain + self.shift
        x = self.second(self.first(self.norm(x)).relu())
        left, right = x.split(self.splits, 1)
        return self.head(left * right)
