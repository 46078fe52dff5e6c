"""The `.amcz` file, as docs/amcz.md specifies it.

Every format version that was ever written must keep opening.
"""

import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from amc.artifacts.changes import Changes, compare, weights_hash
from amc.artifacts.checkpoint import Checkpoint
from amc.compression.coding import MAX_ELEMENTS, decode, encode
from amc.compression.streams import Reader, number, stream

MAGIC = b"AMCZ"
VERSION = 1
_START = struct.Struct("<4sBI")


def pack(
    original: nn.Module,
    model: nn.Module,
    source: Mapping[str, Any],
    preprocessing: dict[str, Any] | None,
    resolution: Mapping[str, Any] | None = None,
) -> bytes:
    """A file that gives `model` back, bit for bit, from the architecture of `original`."""
    changes, tensors = compare(original, model)
    header = {
        "source": {**source, "model": Path(source.get("model", "")).name},
        "preprocessing": preprocessing,
        "resolution": resolution,
        "tensors": list(tensors),
        **asdict(changes),
    }
    text = json.dumps(header, separators=(",", ":"), default=lambda array: array.tolist()).encode()
    parts = [bytes.fromhex(weights_hash(original)), number(len(text))]
    body = b"".join([*parts, stream(text, zlib.Z_DEFAULT_STRATEGY), *map(encode, tensors.values())])
    data = _START.pack(MAGIC, VERSION, _START.size + len(body) + 4) + body
    return data + zlib.crc32(data).to_bytes(4, "little")


def packed_bytes(tensor: Tensor) -> int:
    """What the tensor adds to a file. Its name is in the header, whatever its values."""
    return len(encode(tensor))


def read_packed(path: str | Path) -> Checkpoint:
    reader = Reader(memoryview(Path(path).read_bytes())[_START.size : -4])
    sha256 = reader.take(32).hex()
    header = json.loads(reader.stream(reader.number("the header's size", 2**22)).tobytes())
    return Checkpoint(
        source=header["source"],
        preprocessing=header["preprocessing"],
        original_sha256=sha256,
        changes=Changes(**{field.name: header[field.name] for field in fields(Changes)}),
        tensors={name: decode(reader, MAX_ELEMENTS) for name in header["tensors"]},
        resolution=header["resolution"],
    )
