"""The numbers, byte streams, symbols and positions of docs/amcz.md.

The Huffman coder is zlib's. Its alphabet is the byte and no code is shorter than a bit, so symbols
of a smaller alphabet are coded several to a byte.
"""

import zlib

import numpy as np

from amc.errors import AmcError

_RAW_DEFLATE = -15
_SHORT = 2**15
"""Up to this length, trying every parameter takes no time to speak of."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AmcError(fault)


def number(value: int) -> bytes:
    """Unsigned LEB128."""
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def stream(data: bytes, strategy: int = zlib.Z_HUFFMAN_ONLY) -> bytes:
    """Bytes whose count the reader knows: deflated, or as they are if that is no longer."""
    coder = zlib.compressobj(9, zlib.DEFLATED, _RAW_DEFLATE, 9, strategy)
    coded = coder.compress(data) + coder.flush()
    found = [number(0) + data, number(len(coded)) + coded]
    if strategy == zlib.Z_HUFFMAN_ONLY and len(coded) < len(data) / 3:  # near one bit a byte
        found.append(stream(data, zlib.Z_RLE))
    return min(found, key=len)


def symbols(values: np.ndarray, alphabet: int) -> bytes:
    """Values below `alphabet`, whose count the reader knows."""
    if alphabet == 1:
        return b""
    most = max(group for group in range(1, 9) if alphabet**group <= 256)
    # Larger groups come nearer the entropy, but a short stream does not repay their code table.
    groups = range(1, most + 1) if len(values) <= _SHORT else [most]
    found = []
    for group in groups:
        joined = np.zeros(-(-len(values) // group), np.uint8)
        for place in range(group):
            digits = values[place::group]
            joined[: len(digits)] += digits * np.uint8(alphabet**place)
        found.append(number(group) + stream(joined.tobytes()))
    return min(found, key=len)


def positions(mask: np.ndarray) -> bytes:
    """Where a flat mask is true, as relative indices. The reader knows the mask's length."""
    if mask.all():
        return number(0)
    gaps = np.diff(np.flatnonzero(mask), prepend=-1) - 1
    # The last symbol only skips places, as many as its value: with a skip of 1, this is a bit mask.
    choices = [1, 15, 63, 255]
    if len(mask) > _SHORT:
        choices = [1, 15] if len(mask) < 16 * len(gaps) else [15, 63, 255]
    found = []
    for skip in choices:
        skips, rest = np.divmod(gaps, skip)
        ends = np.cumsum(skips + 1)
        steps = np.full(ends[-1] if len(ends) else 0, skip, np.uint8)
        steps[ends - 1] = rest
        found.append(number(skip) + number(len(steps)) + symbols(steps, skip + 1))
    return min(found, key=len)


class Reader:
    """Reads what the functions above write, and allocates no more than its caller expects."""

    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, count: int) -> memoryview:
        require(count <= len(self.rest), "it declares more bytes than it has")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def number(self, what: str, most: int, least: int = 0) -> int:
        value = 0
        for shift in range(0, 35, 7):
            [byte] = self.take(1)
            value |= (byte & 127) << shift
            if byte < 128:
                break
        require(byte < 128, f"{what} is a number of more than five bytes")
        require(least <= value <= most, f"{what} is {value:,}, not from {least} to {most:,}")
        return value

    def stream(self, count: int) -> np.ndarray:
        size = self.number("the size of a stream", len(self.rest))
        if size == 0:
            return np.frombuffer(self.take(count), np.uint8)
        coder = zlib.decompressobj(_RAW_DEFLATE)
        try:
            data = coder.decompress(self.take(size), count + 1)
        except zlib.error as error:
            raise AmcError(f"a stream cannot be decoded ({error})") from error
        exact = len(data) == count and coder.eof and not coder.unused_data
        require(exact, f"a stream does not hold the {count:,} bytes that it should")
        return np.frombuffer(data, np.uint8)

    def symbols(self, count: int, alphabet: int) -> np.ndarray:
        if alphabet == 1:
            return np.zeros(count, np.uint8)
        group = self.number("the number of symbols in a byte", 8, least=1)
        require(alphabet**group <= 256, f"a byte cannot hold {group} symbols of {alphabet}")
        joined = self.stream(-(-count // group))
        require(int(joined.max(initial=0)) < alphabet**group, "a symbol is outside its alphabet")
        digits = np.arange(256)[:, None] // alphabet ** np.arange(group) % alphabet
        return digits.astype(np.uint8).take(joined, axis=0).ravel()[:count]

    def positions(self, length: int) -> np.ndarray:
        skip = self.number("the longest skip", 255)
        if skip == 0:
            return np.ones(length, bool)
        steps = self.symbols(self.number("the number of relative indices", length), skip + 1)
        kept = steps < skip
        ends = (steps + kept).astype(np.int64)
        ends.cumsum(out=ends)
        require(ends.max(initial=0) <= length, "a relative index points past the end")
        mask = np.zeros(length + 1, bool)
        mask[ends] = kept
        return mask[1:]
