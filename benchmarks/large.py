"""torchvision's VGG-16, whose first linear layer has 25,088 inputs, with weights through timm."""

import timm
import torchvision
from torch import nn


def vgg16() -> nn.Module:
    model = torchvision.models.vgg16()
    published = timm.create_model("vgg16.tv_in1k", pretrained=True).state_dict().values()
    pairs = zip(model.state_dict().items(), published, strict=True)
    model.load_state_dict({name: new.reshape(old.shape) for (name, old), new in pairs})
    return model
