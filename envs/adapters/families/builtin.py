"""The small networks of the pruning literature, which no model library ships."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from amc.envs.adapters.named import NamedAdapter


class BasicBlock(nn.Module):
    """Two 3×3 convolutions, with He et al.'s parameter-free shortcut (option A)."""

    def __init__(self, in_planes: int, planes: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_planes, planes, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.pad = planes // 4 if stride > 1 else 0

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.pad:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.pad, self.pad))
        return F.relu(out + x)


class CifarResNet(nn.Module):
    """The CIFAR-10 ResNet of He et al. (2016), with `6 * blocks + 2` layers."""

    def __init__(self, blocks: int, num_classes: int = 10) -> None:
        super().__init__()

        def stage(in_planes: int, planes: int) -> nn.Sequential:
            rest = (BasicBlock(planes, planes, 1) for _ in range(blocks - 1))
            return nn.Sequential(BasicBlock(in_planes, planes, planes // in_planes), *rest)

        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))


class LeNet5(nn.Module):
    """Caffe's LeNet-5: 431K parameters, and no activation after the convolutions."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 20, 5)
        self.conv2 = nn.Conv2d(20, 50, 5)
        self.fc1 = nn.Linear(800, 500)
        self.fc2 = nn.Linear(500, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv1(x), 2)
        x = F.max_pool2d(self.conv2(x), 2)
        return self.fc2(F.relu(self.fc1(x.flatten(1))))


# The widely shared CIFAR ResNet weights (Idelbayev's) were trained with ImageNet's statistics.
_CIFAR = {"input_size": (3, 32, 32), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_MNIST = {"input_size": (1, 28, 28), "mean": (0.1307,), "std": (0.3081,)}

BUILTINS: dict[str, tuple[Callable[..., nn.Module], dict[str, Any]]] = {
    "resnet20": (partial(CifarResNet, 3), _CIFAR),
    "resnet56": (partial(CifarResNet, 9), _CIFAR),
    "lenet5": (LeNet5, _MNIST),
}


class BuiltinAdapter(NamedAdapter):
    def __init__(self, name: str) -> None:
        self.model = self.name = name
        self.num_classes, self.published = 10, False
        vars(self).update(BUILTINS[name][1])

    @staticmethod
    def names() -> list[str]:
        return list(BUILTINS)

    def create(self, num_classes: int, pretrained: bool) -> nn.Module:
        return BUILTINS[self.name][0](num_classes=num_classes)
