"""A five-class project to try AMC on, for docs/tutorial.md. Nothing is downloaded.

    python examples/shapes.py

That writes shapes/train/ and shapes/val/, with a folder of images for each class, and trains
`Net` on them into shapes.pt.
"""

import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import datasets, transforms

CORNERS = {"disc": 32, "hexagon": 6, "pentagon": 5, "square": 4, "triangle": 3}
SIZE = 32


class Net(nn.Sequential):
    def __init__(self):
        layers = []
        for inputs, outputs, stride in ((3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        super().__init__(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(CORNERS))
        )


def picture(corners):
    """A light polygon on a dark ground, drawn large so that its edges come out smooth."""
    dark, light = (tuple(random.choices(range(low, low + 90), k=3)) for low in (0, 165))
    image = Image.new("RGB", (128, 128), dark)
    circle = *random.choices(range(54, 74), k=2), random.randrange(40, 54)
    ImageDraw.Draw(image).regular_polygon(circle, corners, random.randrange(360), light)
    return image.resize((SIZE, SIZE))


def main(images=200, epochs=12):
    random.seed(0)
    torch.manual_seed(0)
    for part, count in (("train", images), ("val", images // 4)):
        for name, corners in CORNERS.items():
            Path("shapes", part, name).mkdir(parents=True, exist_ok=True)
            for i in range(count):
                picture(corners).save(f"shapes/{part}/{name}/{i}.png")

    prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    data = list(datasets.ImageFolder("shapes/train", prepare))
    loader, model = torch.utils.data.DataLoader(data, 20, shuffle=True), Net()
    optimizer = torch.optim.Adam(model.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs * len(loader))
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            rates.step()
    torch.save(model.state_dict(), "shapes.pt")


if __name__ == "__main__":
    main()
