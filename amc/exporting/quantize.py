"""An ONNX graph in 8-bit integers, by ONNX Runtime's static quantizer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import InferenceSession, SessionOptions
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from amc.exporting.program import exporting

Feed = dict[str, np.ndarray]
MAX_NOISE = 0.005


def fragile_nodes(source: Path, calibration: Sequence[Feed]) -> list[str]:
    """Those that read or write an activation which 8 bits would not do for."""
    noisy = {name for name, share in _noise(source, calibration).items() if share > MAX_NOISE}
    return [x.name for x in onnx.load(source).graph.node if noisy & {*x.input, *x.output}]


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
    ends: dict[str, list[float]] = defaultdict(list)
    variances = defaultdict(list)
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
