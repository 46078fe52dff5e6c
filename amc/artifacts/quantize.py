"""An ONNX graph in 8-bit integers, by ONNX Runtime's static quantizer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import InferenceSession, SessionOptions
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from amc.artifacts.program import exporting

Feed = dict[str, np.ndarray]
NOISE_LIMITS = (0.02, 0.005)


def sparing(source: Path, calibration: Sequence[Feed]) -> Iterator[list[str]]:
    """Ever more nodes to leave in float32: none, then those around the noisiest activations."""
    yield []
    nodes, noise = onnx.load(source).graph.node, _noise(source, calibration)
    for limit in NOISE_LIMITS:
        noisy = {name for name in noise if noise[name] > limit}
        yield [node.name for node in nodes if noisy & {*node.input, *node.output}]


def quantize(
    source: Path, target: Path, calibration: Iterable[Feed], spared: Sequence[str] = ()
) -> None:
    """Unsigned activations, and signed weights with a scale for each channel: the fast kernels.

    On x86 without VNNI those kernels add pairs of products in 16 bits, which full-range weights
    overflow. So weights get 7 bits, except in depthwise convolutions: their kernels do not
    overflow, and with few weights a channel they suffer most from rounding.
    """
    graph = onnx.load(source).graph
    shapes = {tensor.name: tensor.dims[:2] for tensor in graph.initializer}
    full_range = {
        node.input[1]: [{"axis": 0, "reduce_range": False}]
        for node in graph.node
        for attribute in node.attribute
        if node.op_type == "Conv"
        and attribute.name == "group"
        and shapes.get(node.input[1]) == [attribute.i, 1]
    }
    with exporting("the model in int8"):
        quantize_static(
            source,
            target,
            _Reader(calibration),
            per_channel=True,
            nodes_to_exclude=list(spared),
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={
                "TensorQuantOverrides": full_range,
                "OpTypesToExcludeOutputQuantization": ["Gemm"],  # or the top scores are clipped
            },
        )


def open_session(graph: bytes) -> InferenceSession:
    """With as many threads as PyTorch has."""
    options = SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    options.intra_op_num_threads = torch.get_num_threads()
    return InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _noise(source: Path, calibration: Sequence[Feed]) -> dict[str, float]:
    """For each activation, the share of its average channel that rounding would drown.

    All channels share one scale, so a few wide ones leave the others hardly any levels.
    """
    model = onnx.load(source)
    names = [name for node in model.graph.node for name in node.output if name]
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    ends, variances = defaultdict(list), defaultdict(list)
    with exporting("the model in int8"):
        session = open_session(model.SerializeToString())
        for feed in calibration:
            for name, x in zip(names, session.run(None, feed), strict=True):
                if getattr(x, "dtype", None) == np.float32 and x.ndim > 1 and x.size:
                    axis = 1 if x.ndim > 3 else x.ndim - 1
                    ends[name] += [0, x.min(), x.max()]
                    variances[name].append(x.var(tuple({*range(x.ndim)} - {axis})))
        shares = {}
        for name, each in variances.items():
            variance, noise = np.concatenate(each), (np.ptp(ends[name]) / 255) ** 2 / 12
            shares[name] = float(np.mean(noise / (variance[variance > 0] + noise)))
    return shares


class _Reader(CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)
