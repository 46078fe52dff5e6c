"""Prune a detector with two inputs, three heads, and a different number of boxes in each image.

    python examples/detection.py
    amc train --model examples/detection.py:DetectionAdapter --flops 0.5

The network trains for a few seconds on generated boxes, so nothing is downloaded.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_iou

import amc

SIZE, STRIDE = 32, 4


def scenes(count, seed):
    """A batch of colour images and depth maps, each with one to three red or green boxes."""
    generator = torch.Generator().manual_seed(seed)
    pixels = 0.2 * torch.randn(count, 4, SIZE, SIZE, generator=generator)
    quadrants = torch.tensor([[0, 0], [0, 16], [16, 0], [16, 16]])
    targets = []
    for i, scene in enumerate(pixels):
        used = quadrants[torch.randperm(4, generator=generator)[: 1 + i % 3]]
        corners = used + torch.randint(0, 4, used.shape, generator=generator)
        ends = corners + torch.randint(7, 13, used.shape, generator=generator)
        boxes = torch.cat([corners, ends], dim=1)
        classes = torch.randint(2, (len(boxes),), generator=generator)
        for (left, top, right, bottom), colour in zip(
            boxes.tolist(), classes.tolist(), strict=True
        ):
            scene[[colour, 3], top:bottom, left:right] += 1
        targets.append({"boxes": boxes.float(), "classes": classes})
    return {"image": pixels[:, :3], "depth": pixels[:, 3:], "targets": targets}


def block(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    """For each cell: is it inside a box, of which class, and how far away are the box's sides?"""

    def __init__(self):
        super().__init__()
        self.colour, self.depth = block(3, 16, stride=2), block(1, 16, stride=2)
        self.body = nn.Sequential(block(16, 32, stride=2), block(32, 32))
        self.heads = nn.ModuleDict(
            (name, nn.Sequential(block(32, 16), nn.Conv2d(16, width, 1)))
            for name, width in (("inside", 1), ("classes", 2), ("sides", 4))
        )

    def forward(self, image, depth):
        features = self.body(self.colour(image) + self.depth(depth))
        return {name: head(features).flatten(2).mT for name, head in self.heads.items()}


_TICKS = torch.arange(STRIDE / 2, SIZE, STRIDE)
CENTRES = torch.cartesian_prod(_TICKS, _TICKS).flip(1).repeat(1, 2)  # x, y, x, y of each cell
OUTWARDS = STRIDE * torch.tensor([-1, -1, 1, 1])


def loss(outputs, targets):
    total = 0
    for i, target in enumerate(targets):
        sides = (target["boxes"][:, None] - CENTRES) / OUTWARDS
        inside = (sides > 0).all(2)
        box, cell = inside.nonzero().T
        total += F.binary_cross_entropy_with_logits(outputs["inside"][i, :, 0], inside.any(0) * 1.0)
        total += F.cross_entropy(outputs["classes"][i, cell], target["classes"][box])
        total += F.l1_loss(outputs["sides"][i, cell], sides[box, cell])
    return total


class DetectionAdapter(amc.Adapter):
    metric = "F1 at IoU 0.5"
    leave_alone = ("depth.0",)

    def build(self):
        """Yours would load a checkpoint. This one trains, to the same weights every time."""
        torch.manual_seed(0)
        model = Detector()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for step in range(60):
            batch = scenes(8, seed=100 + step)
            optimizer.zero_grad()
            loss(self.forward(model, batch), batch["targets"]).backward()
            optimizer.step()
        return model.eval()

    def data(self):
        return scenes(256, seed=0)

    def forward(self, model, batch):
        return model(batch["image"], batch["depth"])

    def score(self, results):
        found = predicted = present = 0
        for outputs, batch in results:
            for i, target in enumerate(batch["targets"]):
                inside, classes, sides = (
                    outputs[k][i].cpu() for k in ("inside", "classes", "sides")
                )
                cells = inside[:, 0] > 0
                boxes, classes = (CENTRES + sides * OUTWARDS)[cells], classes[cells].argmax(1)
                kept = batched_nms(boxes, inside[cells, 0], classes, iou_threshold=0.2)
                close = box_iou(target["boxes"].cpu(), boxes[kept]) > 0.5
                found += int(
                    (close & (target["classes"].cpu()[:, None] == classes[kept])).any(1).sum()
                )
                predicted += len(kept)
                present += len(target["boxes"])
        return 2 * found / (predicted + present)


if __name__ == "__main__":
    adapter, test = DetectionAdapter(), scenes(128, seed=1)
    result = amc.prune(adapter, flops=0.5, episodes=20)
    with torch.no_grad():
        for name, model in (("original", result.original), ("pruned", result.model)):
            print(f"{name}: F1 {adapter.score([(adapter.forward(model.cpu(), test), test)]):.3f}")
