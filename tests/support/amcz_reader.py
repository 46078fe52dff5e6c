"""A reader of `.amcz` files that follows docs/amcz.md, and shares no code with AMC's."""

import io
import json
import math
import struct
import zlib

TYPES = "float32 float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool complex64"
TYPES = [*TYPES.split(), "uint16", "uint32", "uint64"]
WIDTHS = [4, 2, 2, 8, 8, 4, 2, 1, 1, 1, 8, 2, 4, 8]


class File(io.BytesIO):
    """`tensors` holds (type, shape, bytes) by name, and `codings` those that were met."""

    def __init__(self, data):
        super().__init__(data)
        assert self.read(9) == b"AMCZ\1" + struct.pack("<I", len(data))
        self.original_sha256 = self.read(32).hex()
        self.header = json.loads(self.stream(self.number()))
        self.records_start, self.codings = self.tell(), set()
        self.tensors = {name: self.record() for name in self.header["tensors"]}
        assert self.read() == struct.pack("<I", zlib.crc32(data[:-4]))

    def number(self):
        [byte] = self.read(1)
        return byte if byte < 128 else byte - 128 + 128 * self.number()

    def stream(self, n):
        s = self.number()
        data = zlib.decompress(self.read(s), wbits=-15) if s else self.read(n)
        assert len(data) == n
        return data

    def symbols(self, n, k):
        if k == 1:
            return [0] * n
        g = self.number()
        return [byte // k**i % k for byte in self.stream(math.ceil(n / g)) for i in range(g)][:n]

    def positions(self, n):
        s = self.number()
        if s == 0:
            return range(n)
        marked, place = [], 0
        for v in self.symbols(self.number(), s + 1):
            place += v
            if v < s:
                marked.append(place)
                place += 1
        assert place <= n
        return marked

    def record(self):
        kind = self.number()
        shape = [self.number() for _ in range(self.number())]
        return TYPES[kind], shape, b"".join(self.array(math.prod(shape), WIDTHS[kind]))

    def array(self, n, w, outer=6):
        coding = self.number()
        assert coding < outer
        self.codings.add(coding)
        if coding == 0:
            return [self.read(w) for _ in range(n)]
        if coding == 1:
            return [bytes(word) for word in zip(*[self.stream(n) for _ in range(w)], strict=True)]
        if coding == 2:
            return [struct.pack("<f", *struct.unpack("<e", half)) for half in self.array(n, 2, 2)]
        if coding == 3:
            table = self.array(self.number(), w, 3)
            return [table[index] for index in self.symbols(n, len(table))]
        if coding == 4:
            r = self.number()
            rows, columns = self.positions(r), self.positions(n // r)
            crossings = [row * (n // r) + column for row in rows for column in columns]
            marked = self.positions(len(crossings))
            words = [bytes(w)] * n
            for place, word in zip(marked, self.array(len(marked), w, 4), strict=True):
                words[crossings[place]] = word
            return words
        d = self.number()
        scales = [struct.unpack("<f", word)[0] for word in self.array(n // d, 4, 5)]
        levels = [struct.unpack("b", word)[0] for word in self.array(n, 1, 5)]
        return [struct.pack("<f", level * scales[i // d]) for i, level in enumerate(levels)]
