"""Size against entropy, and speed, of the packed format on ResNet-18's weights (docs/amcz.md)."""

import copy
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from amc.compression.packed import pack, packed_bytes, read_packed
from amc.envs.adapters import resolve

RESULTS = Path(__file__).parent / "results/packing.json"


def rounded(weight: Tensor, deviations: float) -> Tensor:
    step = deviations * weight.std()
    return (weight / step).round() * step


def largest(weight: Tensor, share: float) -> Tensor:
    cut = weight.abs().flatten().kthvalue(round((1 - share) * weight.numel())).values
    return weight * (weight.abs() > cut)


CASES: dict[str, Callable[[Tensor], Tensor]] = {
    "steps of 0.8 deviations": lambda w: rounded(w, 0.8),
    "steps of 1.3 deviations": lambda w: rounded(w, 1.3),
    "steps of 2 deviations": lambda w: rounded(w, 2),
    "the largest 1%, in steps of 0.8": lambda w: rounded(largest(w, 0.01), 0.8),
    "ternary, half zeros": lambda w: largest(w, 0.5).sign() * w.std(),
    "binary": lambda w: w.std().copysign(w),
}


def entropy_bits(weight: Tensor) -> float:
    counts = weight.unique(return_counts=True)[1].double()
    return float(-(counts * (counts / counts.sum()).log2()).sum())


def main() -> None:
    torch.set_num_threads(1)
    rows = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    adapter = resolve("resnet18")
    original = adapter.build()
    for name in [name for name in CASES if name not in rows]:
        model = copy.deepcopy(original)
        tensors = list(model.state_dict().values())
        for tensor in filter(torch.is_floating_point, tensors):
            tensor.copy_((CASES[name](tensor) if tensor.ndim > 1 else tensor).half() + 0.0)
        weights = [tensor for tensor in tensors if tensor.ndim > 1]
        count = sum(weight.numel() for weight in weights)
        with tempfile.TemporaryDirectory() as folder:
            path, start = Path(folder) / "model.amcz", time.process_time()
            size = path.write_bytes(pack(original, model, adapter.source, adapter.preprocessing))
            packed = time.process_time()
            read_packed(path)
            read = time.process_time()
        rows[name] = {
            "zeros": sum(int((weight == 0).sum()) for weight in weights) / count,
            "entropy_bits": sum(map(entropy_bits, weights)) / count,
            "packed_bits": 8 * sum(map(packed_bytes, weights)) / count,
            "file_bytes": size,
            "pack_seconds": packed - start,
            "read_seconds": read - packed,
        }
        RESULTS.write_text(json.dumps(rows, indent=1) + "\n")
        print(name, rows[name])


if __name__ == "__main__":
    main()
