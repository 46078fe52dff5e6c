"""The model file in the `project` fixture's folder, and the options that read its images."""

NET = """
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Flatten(), nn.Linear(256, 4),
    )
"""


FLOPS = 3 * 16 * 9 * 36 + 16 * 16 * 9 * 16 + 256 * 4


IMAGES = "--input-size 8 --mean 0.5 --std 0.25"
