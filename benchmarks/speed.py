"""Images a second: plain PyTorch on MobileNetV2, and the evaluator and ONNX Runtime on a candidate.

    python benchmarks/speed.py DATA

DATA is as for accuracy.py. Run nothing else beside this.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import onnxruntime
import torch
from tables import RESULTS, write_tables

from amc.envs.adapters import resolve
from amc.envs.allocation import sensitivity
from amc.model.device import restore_like, working


def rate(run: Callable[[], object], images: int, repeats: int = 5) -> float:
    """The median, after a warm-up."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return round(images / statistics.median(seconds[1:]), 1)


@torch.no_grad()
def main(data: Path) -> None:
    adapter = resolve("mobilenetv2")
    samples = adapter.samples(data / "imagenet-train")[:512]
    original, (images, _) = adapter.build().eval(), samples[:128].batch()
    rates = {"plain": rate(lambda: original(images[:50]), 50, repeats=5)}

    env = gymnasium.make("amc:amc/ChannelPruning-v0", model=adapter, data=images, device="cpu")
    problem = env.unwrapped.problem
    widths, evaluator = sensitivity(problem), problem.score.scorer.evaluator
    with working(0):
        chunks = evaluator.chunks(samples)
        rates["evaluator"] = rate(lambda: evaluator.outputs(widths, chunks), len(samples), 3)
        rates["selection"] = rate(lambda: evaluator.outputs(widths, chunks[:16]), 128)
        rates["episode"] = rate(lambda: evaluator.outputs(widths, chunks[:1]), evaluator.chunk, 20)

    with tempfile.TemporaryDirectory() as folder:
        candidate, file = restore_like(problem.build(widths), original), f"{folder}/model.onnx"
        torch.onnx.export(candidate, (images[:8],), file, input_names=["x"], verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options)
        batches = [{"x": batch.contiguous().numpy()} for batch in images.split(8)]
        rates["onnxruntime"] = rate(lambda: [session.run(None, x) for x in batches], len(images))
    print(rates)
    (RESULTS / "speed.json").write_text(json.dumps(rates, indent=1) + "\n")
    write_tables()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
