"""The model families that `--model PREFIX:NAME` can name.

A family is one file in this folder, with a subclass of `NamedAdapter`, and one line in `FAMILIES`.
The file is imported only when its prefix is asked for, or to suggest names for an unknown one.
"""

FAMILIES = {
    "": f"{__name__}.builtin:BuiltinAdapter",
    "timm:": f"{__name__}.timm:TimmAdapter",
    "torchvision:": f"{__name__}.torchvision:TorchvisionAdapter",
}

SHORT_NAMES = {"mobilenetv2": "timm:mobilenetv2_100.ra_in1k", "resnet18": "timm:resnet18.a1_in1k"}
