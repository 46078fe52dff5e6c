"""Folders of flat images, and classifiers that read them."""

import torch
from PIL import Image
from torch import nn

from amc.envs.adapters import resolve


def classifier(classes=3):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, classes))
    return resolve(model, input_size=8, mean=0, std=1)


def fill(root, *names):
    """Flat images whose value is their position in `names`."""
    for value, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), value).save(root / name, "PNG")
    return root


def values(x):
    return (x[:, 0, 0, 0] * 255).round().tolist()


def reader(answers):
    """A classifier that gives `answers[value]` for a flat image of that value."""

    class Reader(nn.Module):
        def forward(self, x):
            return torch.eye(max(answers) + 1)[[answers[int(v)] for v in values(x)]]

    return resolve(Reader(), input_size=8, mean=0, std=1)
