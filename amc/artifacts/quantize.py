"""An ONNX graph in 8-bit integers, by ONNX Runtime's static quantizer."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from amc.artifacts.program import exporting


def quantize(source: Path, target: Path, calibration: Iterable[dict[str, np.ndarray]]) -> None:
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
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={
                "TensorQuantOverrides": full_range,
                "OpTypesToExcludeOutputQuantization": ["Gemm"],  # or the top scores are clipped
            },
        )


class _Reader(CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, np.ndarray]]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)
