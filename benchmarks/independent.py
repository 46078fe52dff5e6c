"""Time and score a MobileNetV2 run as its user would, with nothing of AMC's but `amc.load`.

python benchmarks/independent.py RUN TEST_IMAGES
"""

import json
import statistics
import sys
import time
from pathlib import Path

import onnxruntime
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform
from torch import nn

import amc


def session(model: nn.Module, image: torch.Tensor) -> onnxruntime.InferenceSession:
    graph = torch.onnx.export(model, (image,), input_names=["x"], verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph.SerializeToString(), options)


def time_share(pruned: nn.Module, size: list[int]) -> float:
    """The median over 200 pairs of calls."""
    original = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True).eval()
    images = torch.randn(1, *size), torch.randn(1, 3, 224, 224)
    sessions = list(map(session, (pruned, original), images))

    def seconds(i: int) -> float:
        start = time.perf_counter()
        sessions[i].run(None, {"x": images[i].numpy()})
        return time.perf_counter() - start

    return statistics.median(seconds(0) / seconds(1) for _ in range(200))


@torch.no_grad()
def top1(pruned: nn.Module, preprocessing: dict[str, object], folder: Path) -> float:
    """With the files resized straight to the model's input."""
    transform, classes = create_transform(**preprocessing), ImageNetInfo().label_names()
    pruned, hits = pruned.to(memory_format=torch.channels_last), []
    for file in sorted(folder.glob("*/*")):
        scores = pruned(transform(Image.open(file).convert("RGB"))[None])
        hits.append(classes[scores.argmax()] == file.parent.name)
    return statistics.mean(hits)


if __name__ == "__main__":
    run, test = map(Path, sys.argv[1:])
    manifest, pruned = json.loads((run / "manifest.json").read_text()), amc.load(run)
    found = {"time": time_share(pruned, manifest["preprocessing"]["input_size"])}
    if manifest["resolution"]:
        found["top1"] = top1(pruned, manifest["preprocessing"], test)
    print(json.dumps(found))
