"""Small classifiers built from published blocks. Each takes RGB images of 16 pixels or more."""

import torch
from torch import nn
from torch.nn import functional as F


def conv_bn(inputs, outputs, kernel=1, stride=1, groups=1, relu=True):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU() if relu else nn.Identity())


def classifier(*body, features):
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 10))


def shuffle(x, groups):
    n, c, h, w = x.shape
    return x.view(n, groups, c // groups, h, w).transpose(1, 2).reshape(n, c, h, w)


class ShuffleUnit(nn.Module):
    """ShuffleNet V1 (Zhang et al., 2018). A unit that widens also halves the resolution."""

    def __init__(self, inputs, outputs, groups):
        super().__init__()
        self.groups, self.down = groups, outputs != inputs
        middle = outputs // 4
        self.compress = conv_bn(inputs, middle, groups=groups)
        self.depthwise = conv_bn(middle, middle, 3, 1 + self.down, middle, relu=False)
        self.expand = conv_bn(middle, outputs - inputs * self.down, groups=groups, relu=False)

    def forward(self, x):
        y = self.expand(self.depthwise(shuffle(self.compress(x), self.groups)))
        return F.relu(torch.cat([F.avg_pool2d(x, 3, 2, 1), y], 1) if self.down else x + y)


def shufflenet_v1():
    units = [ShuffleUnit(a, b, groups=3) for a, b in ((24, 240), (240, 240), (240, 480))]
    return classifier(conv_bn(3, 24, 3, 2), *units, features=480)


class OctaveConv(nn.Module):
    """Chen et al. (2019): a quarter of the channels live at half the resolution."""

    def __init__(self, inputs, outputs, first=False, last=False):
        super().__init__()
        low_in, low_out = inputs // 4 * (not first), outputs // 4 * (not last)
        sizes_in, sizes_out = (inputs - low_in, low_in), (outputs - low_out, low_out)
        self.paths = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(a, b, 3, padding=1, bias=False) for a in sizes_in if a)
            for b in sizes_out
            if b
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(b) for b in sizes_out if b)

    def forward(self, x):
        high, low = x if isinstance(x, list) else (x, None)
        outputs = [self.paths[0][0](high)]
        if low is not None:
            outputs[0] = outputs[0] + F.interpolate(self.paths[0][1](low), scale_factor=2)
        if len(self.paths) > 1:
            outputs.append(self.paths[1][0](F.avg_pool2d(high, 2)))
            if low is not None:
                outputs[1] = outputs[1] + self.paths[1][1](low)
        outputs = [F.relu(norm(y)) for norm, y in zip(self.norms, outputs, strict=True)]
        return outputs if len(outputs) > 1 else outputs[0]


def octave_net():
    body = OctaveConv(16, 32, first=True), OctaveConv(32, 32), OctaveConv(32, 48, last=True)
    return classifier(conv_bn(3, 16, 3, 2), *body, features=48)


class PatternResidual(nn.Module):
    """SEP-Net (Li et al., 2017): a grouped k×k pattern convolution plus a 1×1 one."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.pattern = conv_bn(inputs, outputs, 3, groups=4, relu=False)
        self.point = conv_bn(inputs, outputs, relu=False)

    def forward(self, x):
        return F.relu(self.pattern(x) + self.point(x))


class SepModule(nn.Module):
    def __init__(self, width):
        super().__init__()
        half = width // 2
        blocks = PatternResidual(half, half // 2), PatternResidual(half // 2, half)
        self.body = nn.Sequential(conv_bn(width, half), *blocks, conv_bn(half, width, relu=False))

    def forward(self, x):
        return F.relu(x + self.body(x))


def sep_net():
    body = SepModule(64), conv_bn(64, 128, 3, 2, groups=4), SepModule(128)
    return classifier(conv_bn(3, 64, 3, 2), *body, features=128)


def mobilenet_v1():
    body = [
        nn.Sequential(conv_bn(a, a, 3, stride, groups=a), conv_bn(a, b))
        for a, b, stride in ((16, 32, 1), (32, 64, 2), (64, 64, 1))
    ]
    return classifier(conv_bn(3, 16, 3, 2), *body, features=64)


class C2f(nn.Module):
    """YOLOv8's block: half the channels pass through bottlenecks, and every stage is joined."""

    def __init__(self, inputs, outputs, chunk=True):
        super().__init__()
        self.c, self.chunk = outputs // 2, chunk
        self.enter = conv_bn(inputs, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv_bn(self.c, self.c, 3), conv_bn(self.c, self.c, 3)) for _ in range(2)
        )
        self.leave = conv_bn(4 * self.c, outputs)

    def forward(self, x):
        x = self.enter(x)
        stages = list(x.chunk(2, 1) if self.chunk else x.split((self.c, self.c), 1))
        for block in self.blocks:
            stages.append(stages[-1] + block(stages[-1]))
        return self.leave(torch.cat(stages, 1))


def c2f_net():
    return classifier(conv_bn(3, 16, 3, 2), C2f(16, 32), C2f(32, 32, chunk=False), features=32)


NETWORKS = {
    build.__name__: build for build in (shufflenet_v1, octave_net, sep_net, mobilenet_v1, c2f_net)
}
