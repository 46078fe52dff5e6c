"""The `.amcz` file, as docs/amcz.md specifies it.

Every format version that was ever written must keep opening.
"""

import struct
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from amc.compression.coding import decode, encode, footprint
from amc.compression.header import read_header, write_header
from amc.compression.streams import Reader, require
from amc.errors import AmcError
from amc.storage.changes import Changes, compare, first_difference, weights_hash
from amc.storage.checkpoint import Checkpoint, stored_source

SUFFIX = ".amcz"
MAGIC = b"AMCZ"
VERSION = 1
MAX_BYTES = 2**32 - 1
"""Of a file, and of its tensors once unpacked."""
_START = struct.Struct("<4sBI")
_CHECKSUM = struct.Struct("<I")


def pack(
    original: nn.Module,
    model: nn.Module,
    source: Mapping[str, Any],
    preprocessing: dict[str, Any] | None,
    resolution: Mapping[str, Any] | None = None,
    original_sha256: str | None = None,
) -> bytes:
    """A file that is proven to give `model` back, bit for bit, from the `original` architecture.

    Give `original_sha256` if `original` does not hold the weights that `model` came from.
    """
    changes, tensors = compare(original, model)
    identity = bytes.fromhex(original_sha256 or weights_hash(original, changes.transient))
    header = {
        "source": stored_source(source),
        "preprocessing": preprocessing,
        "resolution": resolution,
        "tensors": list(tensors),
        **asdict(changes),
    }
    if not changes.transient:
        del header["transient"]  # every byte counts
    try:
        records = [encode(tensors.pop(name)) for name in list(tensors)]
        body = b"".join([identity, write_header(header), *records])
        size = _START.size + len(body) + _CHECKSUM.size
        require(size <= MAX_BYTES, "the file would take 4 GiB or more")
        difference = first_difference(_unpack(memoryview(body), size).restore(original), model)
        require(difference is None, f"{difference} would differ when it is loaded")
    except AmcError as error:
        raise AmcError(f"the model cannot be packed: {error}") from error
    data = _START.pack(MAGIC, VERSION, size) + body
    return data + _CHECKSUM.pack(zlib.crc32(data))


def packed_bytes(tensor: Tensor) -> int:
    """What the tensor adds to a file. Its name is in the header, whatever its values."""
    return len(encode(tensor))


def read_packed(path: str | Path) -> Checkpoint:
    """Raise with the cause unless the file is whole and well formed."""
    try:
        data = memoryview(_read(Path(path)))
    except OSError as error:
        raise AmcError(f"cannot read {path}: {error.strerror}") from error
    content, checksum = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    if checksum != _CHECKSUM.pack(zlib.crc32(content)):
        raise AmcError(f"{path} was edited or damaged: its checksum does not match")
    try:
        return _unpack(content[_START.size :], len(data))
    except AmcError as error:
        raise AmcError(f"{path} is not a valid packed model: {error}") from error


class _Packed(Checkpoint):
    """Whether a header's changes make sense shows only beside the architecture."""

    def restore(self, architecture: nn.Module) -> nn.Module:
        modules = dict(architecture.named_modules(remove_duplicate=False))
        changes = self.changes
        for name in (*self.tensors, *changes.tied, *changes.shapes, *changes.attributes):
            owner, _, attribute = name.rpartition(".")
            if owner in modules and callable(getattr(modules[owner], attribute, None)):
                raise AmcError(f"the checkpoint is of another model: here {name} is code, not data")
        try:
            return super().restore(architecture)
        except AmcError:
            raise
        # An attribute that cannot be decoded, or a value of a kind that the module refuses.
        except (
            AttributeError,
            KeyError,
            RuntimeError,
            TypeError,
            ValueError,
            OverflowError,
        ) as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            raise AmcError(f"the checkpoint does not fit this model ({cause})") from error


def _read(path: Path) -> bytes:
    """The first bytes say whether the rest is worth reading."""
    require(path.is_file(), f"no packed file at {path}")
    with path.open("rb") as file:
        start, found = file.read(_START.size), path.stat().st_size
        require(MAGIC.startswith(start[: len(MAGIC)]), f"{path} is not a packed AMC model")
        require(len(start) == _START.size, f"{path} is truncated: it has {found} bytes")
        _, version, size = _START.unpack(start)
        newer = f"newer than this AMC reads ({VERSION}): upgrade"
        require(version <= VERSION, f"{path} has format version {version}, {newer}")
        require(version > 0, f"{path} was edited or damaged: there is no format version 0")
        require(found >= size, f"{path} is truncated: it has {found:,} of {size:,} bytes")
        require(
            found == size, f"{path} was edited or damaged: it has {found:,} bytes, not {size:,}"
        )
        file.seek(0)
        return file.read(size)


def _unpack(body: memoryview, file_size: int) -> Checkpoint:
    reader = Reader(body)
    original_sha256 = reader.take(32).hex()
    header = read_header(reader)
    # A few bytes can describe any number of zeros, so only this bounds the memory.
    allowance = min(2**24 + 1024 * file_size, MAX_BYTES)
    tensors = {}
    for name in header["tensors"]:
        try:
            tensors[name] = tensor = decode(reader, allowance)
        except AmcError as error:
            raise AmcError(f"in {name}, {error}") from error
        allowance -= footprint(tensor.numel(), tensor.dtype)
    require(not reader.rest, "there are bytes after the last tensor")

    changes = Changes.of(header)
    extras = set(changes.extras)
    for name, (_, after) in changes.shapes.items():
        stored = tensors.get(changes.tied.get(name, name))
        shape = None if stored is None or name in extras else list(stored.shape)
        require(after == shape, f"{name} does not have the shape that the header gives it")
    return _Packed(
        source=header["source"],
        preprocessing=header["preprocessing"],
        original_sha256=original_sha256,
        changes=changes,
        tensors=tensors,
        resolution=header["resolution"],
    )
