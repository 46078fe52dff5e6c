"""An ONNX graph in float32."""

from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from onnxruntime import InferenceSession, SessionOptions

from amc.exporting.formats.base import Format, Runner, Source
from amc.exporting.onnx_graph import feed


class Onnx(Format):
    file = "model.onnx"

    def write(self, source: Source, path: Path) -> None:
        path.write_bytes(source.onnx)

    def open(self, source: Source, path: Path) -> Runner:
        session = open_session(path.read_bytes())
        return lambda batch: list(map(torch.tensor, session.run(None, feed(session, batch))))

    def read_metadata(self, path: Path) -> dict[str, str]:
        try:
            entries = onnx.load(path, load_external_data=False).metadata_props
        except DecodeError:
            return {}
        return {entry.key: entry.value for entry in entries}


def open_session(graph: bytes) -> InferenceSession:
    """A session with as many threads as PyTorch has."""
    options = SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    options.intra_op_num_threads = torch.get_num_threads()
    return InferenceSession(graph, options, providers=["CPUExecutionProvider"])
