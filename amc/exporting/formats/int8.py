"""An ONNX graph in 8-bit integers, by ONNX Runtime's static quantizer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from amc.data import Batch, Samples
from amc.errors import AmcError
from amc.exporting.formats.base import Exported, Pairs, Source, difference
from amc.exporting.formats.onnx import Onnx, open_session
from amc.exporting.onnx_graph import feed
from amc.exporting.program import exporting

Feed = dict[str, np.ndarray]
MAX_NOISE = 0.005
TOLERANCE = 0.5
"""The largest error, relative to how much the outputs vary from sample to sample."""
CALIBRATION, COMPARISON, CHUNK, TRIALS = 64, 128, 4, 8


class Int8(Onnx):
    file = "model.int8.onnx"
    min_samples = 16

    def write(self, source: Source, path: Path) -> None:
        """If the plain result is poor, the operators around noisy activations stay in float32."""
        super().write(source, original := path.with_name("float32.onnx"))
        graph, batches = onnx.load(original).graph, list(_split(source)[0].batches(CHUNK))
        feeds = [feed((node.name for node in graph.input), batch) for batch in batches]
        spared: list[str] = []
        _quantize(original, path, feeds)
        if _over_spread(self.compare(source, path, batches[:TRIALS])) > 0.9 * TOLERANCE:
            _quantize(original, path, feeds, spared := _fragile_nodes(original, feeds))
        self.spared = len(spared) / len(graph.node)
        original.unlink()

    def verify(self, source: Source, path: Path) -> Exported:
        _, unseen = _split(source)
        pairs = self.compare(source, path, [*unseen[:1].batches(1), *unseen[1:].batches(CHUNK)])
        if (ratio := _over_spread(pairs)) > TOLERANCE:
            raise AmcError(
                f"nothing was written: this model does not survive int8, where its error is "
                f"{ratio:.0%} of its outputs' spread; export it without --int8"
            )
        (found, wanted), *more = pairs
        agreement = None
        if not more and wanted.ndim == 2 and wanted.shape[1] > 1:
            agreement = float((found.argmax(1) == wanted.argmax(1)).double().mean())
        size = path.stat().st_size
        return Exported(path, size, difference(pairs), agreement, len(unseen), self.spared)

    def compare(self, source: Source, path: Path, batches: list[Batch]) -> Pairs:
        """The size of an error in an index means nothing, unless indices are all there is."""
        pairs = super().compare(source, path, batches)
        scores = [pair for pair in pairs if pair[1].is_floating_point()]
        return scores or [(a.float(), b.float()) for a, b in pairs]


def _split(source: Source) -> tuple[Samples, Samples]:
    """The samples to calibrate on, and others to compare on."""
    samples = source.samples
    assert samples is not None
    order = np.random.default_rng(0).permutation(len(samples))  # data is often sorted by class
    cut = min(CALIBRATION, len(samples) // 2)
    return samples[order[:cut]], samples[order[cut : cut + COMPARISON]]


def _fragile_nodes(source: Path, calibration: Sequence[Feed]) -> list[str]:
    """The nodes that read or write an activation which 8 bits would not do for."""
    noisy = {name for name, share in _noise(source, calibration).items() if share > MAX_NOISE}
    return [x.name for x in onnx.load(source).graph.node if noisy & {*x.input, *x.output}]


def _quantize(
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


def _over_spread(pairs: Pairs) -> float:
    """The worst output's error, relative to how much that varies from sample to sample."""
    sizes = ((float((a - b).norm()), float((b - b.mean(0)).norm())) for a, b in pairs)
    return max((error / spread for error, spread in sizes if spread > 0), default=0)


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
        for inputs in calibration:
            for name, x in zip(names, session.run(None, inputs), strict=True):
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
