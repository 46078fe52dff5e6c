"""A tensor as bytes, in the smallest of the codings of docs/amcz.md.

The codings work on *words*, the elements' bits as unsigned integers, so they lose nothing. One
coding hands its parts to lower ones: a pruned layer with shared weights is SPARSE, its kept weights
are a CODEBOOK, and the centroids are HALF.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from amc.compression.streams import Reader, number, positions, require, stream, symbols

RAW, PLANES, HALF, CODEBOOK, SPARSE, SCALED = range(6)
DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    *(torch.complex64, torch.uint16, torch.uint32, torch.uint64),
)
MAX_DIMENSIONS = 16
MAX_ELEMENTS = 2**30


def encode(tensor: Tensor) -> bytes:
    """The tensor's record: its type, shape and elements."""
    storable = tensor.dtype in DTYPES and tensor.layout == torch.strided
    require(storable, f"the format has no {tensor.layout} tensors of {tensor.dtype}")
    _check_shape(list(tensor.shape))
    # Of a tensor's own memory, `view` would refuse some strides, such as an empty tensor's.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    words = flat.view(torch.uint8).numpy().view(f"<u{tensor.element_size()}")
    head = [DTYPES.index(tensor.dtype), tensor.dim(), *tensor.shape]
    return b"".join(map(number, head)) + _smallest(words.reshape(tensor.shape))


def decode(reader: Reader, allowance: int) -> Tensor:
    """The next record's tensor, unless its footprint is above `allowance`."""
    dtype = DTYPES[reader.number("the type", len(DTYPES) - 1)]
    dimensions = reader.number("the number of dimensions", MAX_DIMENSIONS)
    shape = [reader.number("a dimension", MAX_ELEMENTS) for _ in range(dimensions)]
    _check_shape(shape)
    count = math.prod(shape)
    fits = footprint(count, dtype) <= allowance
    require(fits, f"the shape {shape} unpacks to more than a file of this size may")
    words = _read(reader, count, dtype.itemsize)
    require(dtype != torch.bool or words.max(initial=0) <= 1, "a boolean is neither 0 nor 1")
    tensor = torch.empty(count, dtype=dtype, device="cpu")
    tensor.view(torch.uint8).numpy()[:] = words.view(np.uint8)
    return tensor.view(shape)


def footprint(count: int, dtype: torch.dtype) -> int:
    """Bytes in memory. Narrow elements take as much to decode as float32 does."""
    return count * max(dtype.itemsize, 4)


def _check_shape(shape: list[int]) -> None:
    # The strides of an empty tensor can overflow too.
    fits = len(shape) <= MAX_DIMENSIONS and math.prod(filter(None, shape)) <= MAX_ELEMENTS
    require(fits, f"the shape {shape} is too large for a packed file")


def _smallest(words: np.ndarray, highest: int = SCALED) -> bytes:
    with np.errstate(all="ignore"):  # a guess that overflows is inexact, and so is dropped
        return min((number(tag) + body for tag, body in _codings(words, highest)), key=len)


def _codings(words: np.ndarray, highest: int) -> Iterator[tuple[int, bytes]]:
    """Each coding up to `highest` that is exact and has a chance of being the smallest."""
    flat = words.ravel()
    yield RAW, flat.tobytes()
    if flat.size == 0:
        return
    if highest >= SCALED and flat.itemsize == 4 and (body := _scaled(words)):
        yield SCALED, body
    if highest >= SPARSE and not flat.all():
        yield SPARSE, _sparse(words)
    if highest >= CODEBOOK and (table := _distinct(flat)) is not None:
        indices = np.searchsorted(table, flat).astype(np.uint8)
        yield CODEBOOK, number(len(table)) + _smallest(table, HALF) + symbols(indices, len(table))
        if flat.itemsize > 1 and flat.size > 64 * len(table):  # then the table is negligible
            return
    if highest >= HALF and flat.itemsize == 4:
        half = flat.view("<f4").astype("<f2")
        if np.isfinite(half).all() and np.array_equal(half.astype("<f4").view("<u4"), flat):
            yield HALF, _smallest(half.view("<u2"), PLANES)
            return
    planes = flat.view(np.uint8).reshape(-1, flat.itemsize).T
    yield PLANES, b"".join(stream(plane.tobytes()) for plane in planes)


def _distinct(flat: np.ndarray) -> np.ndarray | None:
    """The distinct words in order, if there are at most 256."""
    if len(np.unique(flat[:1024])) > 256:
        return None
    ordered = np.sort(flat)
    table = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return table if len(table) <= 256 else None


def _sparse(words: np.ndarray) -> bytes:
    """Pruning empties whole rows and columns, which then need no indices."""
    kept = words.reshape(len(words) if words.ndim > 1 else words.size, -1) != 0
    rows, columns = kept.any(axis=1), kept.any(axis=0)
    where = b"".join(map(positions, (rows, columns, kept[rows][:, columns].ravel())))
    return number(len(rows)) + where + _smallest(words.ravel().compress(kept.ravel()), CODEBOOK)


def _scaled(words: np.ndarray) -> bytes | None:
    """As signs or 8-bit levels, times one scale for the tensor, each channel or each filter."""
    sizes = sorted({math.prod(words.shape[axis:]) for axis in range(3)} - {1}, reverse=True)
    for top, size in product((1, 127), sizes):
        groups = words.reshape(-1, size)
        # A few groups rule out most tensors.
        if (len(groups) <= 8 or _factors(groups[:8], top)) and (factors := _factors(groups, top)):
            scales, levels = factors
            parts = _smallest(scales, SPARSE), _smallest(levels.reshape(words.shape), SPARSE)
            return number(size) + b"".join(parts)
    return None


def _factors(groups: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The words of the scales and the levels, if each row's largest magnitude is level `top`."""
    values = groups.view("<f4")
    scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(top)
    levels = np.rint(values / np.where(scales, scales, np.float32(1))).astype(np.int8)
    if np.isfinite(scales).all() and np.array_equal((levels * scales).view("<u4"), groups):
        return scales.ravel().view("<u4"), levels.view(np.uint8)
    return None


def _read(reader: Reader, count: int, width: int, highest: int = SCALED) -> np.ndarray:
    """`count` words of `width` bytes."""
    word = np.dtype(f"<u{width}")
    tag = reader.number("the coding", highest)
    require(width == 4 or tag not in (HALF, SCALED), f"coding {tag} is for words of four bytes")
    if tag == RAW:
        return np.frombuffer(reader.take(count * width), word)
    if tag == PLANES:
        return np.stack([reader.stream(count) for _ in range(width)], axis=1).ravel().view(word)
    if tag == HALF:
        half = _read(reader, count, 2, PLANES).view("<f2")
        require(np.isfinite(half).all(), "a half-precision number is not finite")
        return half.astype("<f4").view(word)
    if tag == CODEBOOK:
        size = reader.number("the size of a codebook", 256, least=1)
        return _read(reader, size, width, HALF)[reader.symbols(count, size)]

    divisor = reader.number("a divisor of the number of elements", count, least=1)
    require(count % divisor == 0, f"{divisor:,} does not divide {count:,} elements")
    if tag == SPARSE:
        rows, columns = reader.positions(divisor), reader.positions(count // divisor)
        kept = np.outer(rows, columns).ravel()
        kept[kept.copy()] = reader.positions(int(np.count_nonzero(kept)))
        words = np.zeros(count, word)
        words[kept] = _read(reader, int(np.count_nonzero(kept)), width, CODEBOOK)
        return words
    scales = _read(reader, count // divisor, 4, SPARSE).view("<f4")
    require(np.isfinite(scales).all(), "a scale is not finite")
    levels = _read(reader, count, 1, SPARSE).view(np.int8).reshape(-1, divisor)
    with np.errstate(all="ignore"):
        return (levels * scales[:, None]).ravel().view(word)
