"""The packed file: exact, near the entropy, as documented, and safe to open whatever it holds."""

import copy
import json
import math
import random
import struct
import tracemalloc
import zlib

import pytest
import torch
from support import FIXTURES
from support.amcz_reader import TYPES, File
from support.awkward_net import INPUTS, Net
from torch import nn

from amc import AmcError
from amc.compression.packed import pack, packed_bytes, read_packed
from amc.compression.streams import number
from amc.envs.adapters.families.builtin import LeNet5
from amc.storage.changes import weights_hash

VERSION_1 = FIXTURES / "v1.amcz"
SOURCE = {"model": "net.py:Net"}
PREPROCESSING = {"input_size": [3, 2, 2], "mean": [0.5] * 3, "std": [0.25] * 3}
RESOLUTION = {"original": [4, 4], "pruned": [2, 2]}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def opened(tmp_path):
    def read(data):
        path = tmp_path / "model.amcz"
        path.unlink(missing_ok=True)  # overwriting would wait for the disk
        path.write_bytes(data)
        return read_packed(path)

    return read


def holding(module=None, **tensors):
    module = module or nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    kind = str(tensor.dtype).removeprefix("torch.")
    return kind, list(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def state(model):
    return {name: bits(tensor) for name, tensor in model.state_dict().items()}


def drawn(shape, chances):
    """Each element is zero or a centroid, with these chances."""
    values = torch.cat([torch.zeros(1), torch.randn(len(chances) - 1).half().float()])
    indices = torch.multinomial(torch.tensor(chances), math.prod(shape), replacement=True)
    return values[indices].view(shape)


def eight_bit(weight):
    scale = (weight.abs().amax(1, keepdim=True) / 127).half().float()
    return (weight / scale).round() * scale + 0.0


def entropy_bytes(tensor):
    counts = tensor.unique(return_counts=True)[1].double()
    return float(-(counts * (counts / counts.sum()).log2()).sum() / 8)


def one_of_each_coding():
    """Without random numbers, as the fixture holds these."""
    index = torch.arange(240)
    mixed = index * index * 37 % 101
    signs = (mixed % 2 * 2.0 - 1).view(3, 5, 4, 4)
    return {
        "planes": (index + 1) * 2**40,
        "halves": (index[:40] - 7.5) / 8,
        "codebook": (mixed % 3 + 1) / 8,
        "sparse": ((mixed < 20) * (index % 20 > 4) * (index > 39) * (mixed % 4)).view(12, 20) / 4,
        "scaled": signs * (index[:15] + 1).view(3, 5, 1, 1) / 16,
    }


def small_file():
    original, pruned = (holding(net, **one_of_each_coding()) for net in (Net(), Net(4, bias=True)))
    pruned(INPUTS)
    return original.eval(), pruned.eval(), pack(original, pruned, SOURCE, PREPROCESSING, RESOLUTION)


def sealed(body):
    data = b"AMCZ\1" + struct.pack("<I", len(body) + 13) + body
    return data + struct.pack("<I", zlib.crc32(data))


def with_header(header, records=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return sealed(bytes(32) + number(len(text)) + deflated(text) + records)


def deflated(data):
    coded = zlib.compress(data, wbits=-15)
    return number(len(coded)) + coded


def with_records(*records):
    """Each record is a list of numbers and bytes."""
    header = {"source": SOURCE, "preprocessing": None, "resolution": None, "extras": []}
    header |= {"tensors": list("abc"[: len(records)]), "shapes": {}, "attributes": {}, "tied": {}}
    parts = [number(part) if isinstance(part, int) else part for each in records for part in each]
    return with_header(header, b"".join(parts))


def edited(data, change):
    file = File(data)
    change(file.header)
    return with_header(file.header, data[file.records_start : -4])


def test_a_channel_pruned_model_comes_back(opened):
    original, pruned, data = small_file()
    checkpoint = opened(data)
    restored = checkpoint.restore(holding(Net(), **one_of_each_coding()))
    assert state(restored) == state(pruned)
    assert torch.equal(restored(INPUTS), pruned(INPUTS))
    assert restored.first.weight is restored.second.weight
    assert restored.sizes == pruned.sizes
    assert checkpoint.original_sha256 == weights_hash(original) == File(data).original_sha256
    assert (checkpoint.preprocessing, checkpoint.resolution) == (PREPROCESSING, RESOLUTION)
    assert pack(original, pruned, {"model": "a/b/net.py:Net"}, PREPROCESSING, RESOLUTION) == data
    given = pack(original, pruned, SOURCE, None, original_sha256="ab" * 32)
    assert opened(given).original_sha256 == "ab" * 32
    with pytest.raises(AmcError, match="of another model"):
        checkpoint.restore(Net())


def test_version_1_keeps_opening():
    restored = read_packed(VERSION_1).restore(holding(Net(), **one_of_each_coding()))
    documented = File(VERSION_1.read_bytes())
    assert documented.codings == set(range(6))
    for name, expected in one_of_each_coding().items():
        assert bits(getattr(restored, name)) == bits(expected) == documented.tensors[name]
    assert state(restored)["first.weight"] == documented.tensors["first.weight"]
    assert restored(INPUTS).shape == (2, 2)


@pytest.mark.filterwarnings("error")
def test_every_tensor_is_exact_in_both_readers(opened):
    odd = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, 3e38, 65504, 2**-24])
    cases = [odd, odd.repeat(50), odd[:2].repeat(30, 4), odd[[1, 7, 8]], -torch.zeros(5, 9)]
    cases += [torch.randn(9, 4, 3, 3).to(memory_format=torch.channels_last), torch.randn(9)[::2]]
    cases += [torch.randn(900).half().float(), torch.randn(900).bfloat16().float()]
    cases += [torch.randn(40, 50).relu(), eight_bit(torch.randn(9, 200)), torch.ones(1).expand(70)]
    cases += [torch.randn(9, 8, 3, 3).sign() * torch.randn(9, 8, 1, 1), torch.eye(200).flip(0)]
    cases += [drawn((40, 50), [1.0] * k) for k in (2, 3, 6, 7, 16, 17, 256, 257)]
    cases += [drawn((200, 200), [1 - kept, kept]) for kept in (1e-4, 0.01, 0.2, 0.999)]
    for dtype in (getattr(torch, name) for name in TYPES):
        noise = torch.randint(2 if dtype == torch.bool else 256, (60 * dtype.itemsize,))
        words = noise.to(torch.uint8).view(dtype)
        cases += [words, words[0], words[:0], words[:0].view(3, 0, 2), words[:3].repeat(4, 9)]
        cases += [torch.cat([noise * 0, noise, noise * 0]).to(torch.uint8).view(dtype).view(18, 10)]
    model = holding(**{f"t{i}": tensor for i, tensor in enumerate(cases)})
    data = pack(model, model, SOURCE, None)
    documented = File(data)
    assert state(opened(data).restore(model)) == state(model) == documented.tensors
    assert sum(map(packed_bytes, cases)) == len(data) - documented.records_start - 4


@pytest.mark.parametrize(
    "chances",
    [
        [0, 0.5, 0.5],
        [0, 0.95, 0.05],
        [0.5, 0.25, 0.25],
        [0.9, 0.05, 0.05],
        [0.6, *[0.4**i / 4 for i in range(1, 7)] * 2],
        [0.97, *[0.001] * 30],
        [0.99, *[0.001] * 8],
    ],
)
def test_size_is_near_the_entropy(chances):
    weight = drawn((500, 800), chances)
    assert packed_bytes(weight) < 1.06 * entropy_bytes(weight) + 50


def test_empty_rows_and_columns_cost_about_a_bit_each():
    live, weight = drawn((100, 200), [0.9, 0.05, 0.05]), torch.zeros(500, 800)
    weight[torch.randperm(500)[:100, None], torch.randperm(800)[:200]] = live
    assert packed_bytes(weight) < packed_bytes(live) + (500 + 800) / 8 + 30


def test_scaled_tensors_cost_their_levels_and_scales():
    signs = torch.randn(64, 64, 3, 3).sign()
    for shape in (1, 1, 1, 1), (64, 1, 1, 1), (64, 64, 1, 1):
        scales = torch.rand(shape).half().float()
        assert packed_bytes(signs * scales) < signs.numel() / 8 + 2 * scales.numel() + 30
    assert packed_bytes(eight_bit(torch.randn(64, 64))) < 64 * 64 + 2 * 64 + 30


def test_all_but_the_tensors_takes_a_few_hundred_bytes():
    model, preprocessing = LeNet5(), {"input_size": [1, 28, 28], "mean": [0.13], "std": [0.3]}
    data = pack(model, model, {"model": "lenet5", "num_classes": 10}, preprocessing)
    assert len(data) - sum(map(packed_bytes, model.parameters())) < 300


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: holding(a=torch.zeros(2, dtype=torch.complex128)), "no .* torch.complex128"),
        (lambda: holding(a=torch.zeros([1] * 17)), "too large"),
        (
            lambda: holding(a=torch.zeros(2**22 + 2**17, dtype=torch.int8)),
            "more than a file of this size may",
        ),
    ],
)
def test_what_could_not_be_opened_is_not_packed(model, cause):
    with pytest.raises(AmcError, match=f"cannot be packed: .*{cause}"):
        pack(model(), model(), SOURCE, None)


def test_a_model_that_would_load_differently_is_not_packed():
    with pytest.raises(AmcError, match="0 would differ"):
        pack(nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh()), SOURCE, None)


def test_damaged_and_foreign_files_are_refused(opened, tmp_path):
    data = VERSION_1.read_bytes()
    for size in range(len(data)):
        with pytest.raises(AmcError, match="is truncated"):
            opened(data[:size])
        with pytest.raises(AmcError, match="checksum" if size > 8 else "model.amcz"):
            opened(data[:size] + bytes([data[size] ^ 1 << size % 8]) + data[size + 1 :])
    for bad, cause in [
        (data + b"\0", "edited or damaged"),
        (b"AMCZ\2" + data[5:], "version 2, newer"),
        (b"PK\3\4" + data[4:], "not a packed AMC model"),
        (sealed(b""), "more bytes than it has"),
    ]:
        with pytest.raises(AmcError, match=cause):
            opened(bad)
    for path in tmp_path, tmp_path / "absent.amcz":
        with pytest.raises(AmcError, match="no packed file"):
            read_packed(path)


def test_absurd_files_are_refused_in_little_memory(opened):
    bomb, constant = deflated(bytes(2**24)), [3, 1, 0, bytes(4)]
    for data, cause in [
        (sealed(bytes(32) + number(2**30) + bomb), "header's size is 1,073,741,824"),
        (sealed(bytes(32) + number(100) + bomb), "does not hold the 100 bytes"),
        (with_header(b"[" * 10**5), "not JSON"),
        (with_header(b"1" * 10**5), "not JSON"),
        (with_header(b"\xff"), "not JSON"),
        (with_header([]), "not a JSON object"),
        (with_records([0, 1, 2**29, *constant]), "more than a file of this size may"),
        (with_records([0, 1, 2**18, *constant], [0, 1, 2**22, *constant]), "in b, the shape"),
        (with_records([0, 3, 2**30, 2**30, 2**30, *constant]), "too large"),
        (with_records([0, 4, 0, 2**30, 2**30, 2**30, 0]), "too large"),
        (with_records([0, 17]), "dimensions is 17"),
        (with_records([14]), "type is 14"),
        (with_records([b"\x80" * 99]), "more than five bytes"),
        (with_records([0, 1, 2**20, 0]), "more bytes than it has"),
        (with_records([8, 1, 0, 1, bomb]), "does not hold the 0 bytes"),
        (with_records([8, 1, 9, 1, 4, b"\x05\xff\xff\xff"]), "cannot be decoded"),
        (with_records([8, 1, 9, 3, 257]), "codebook is 257"),
        (with_records([8, 1, 9, 3, 1, 3]), "coding is 3"),
        (with_records([8, 1, 1, 3, 3, 0, b"abc", 1, 0, b"\3"]), "outside its alphabet"),
        (with_records([8, 1, 1, 3, 3, 0, b"abc", 6]), "cannot hold 6 symbols"),
        (with_records([8, 1, 9, 4, 2]), "does not divide"),
        (with_records([8, 1, 9, 4, 1, 0, 0, 15, 1, 1, 0, b"\x09"]), "past the end"),
        (with_records([8, 1, 1, 5]), "words of four bytes"),
        (with_records([0, 0, 2, 0, b"\0\x7c"]), "not finite"),
        (with_records([9, 0, 0, b"\2"]), "neither 0 nor 1"),
        (with_records([8, 0, 0, b"ab"]), "after the last tensor"),
    ]:
        tracemalloc.start()
        try:
            with pytest.raises(AmcError, match=cause):
                opened(data)
            assert tracemalloc.get_traced_memory()[1] < 2**23
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("key", "name", "value", "cause"),
    [
        ("attributes", "conv._modules", [0, 1], "no valid 'attributes'"),
        ("attributes", "__class__", [0, 1], "no valid 'attributes'"),
        ("attributes", "two\nlines", [0, 1], "no valid 'attributes'"),
        ("attributes", "forward", [0, 1], "forward is code"),
        ("attributes", "conv", [0, None], "conv is code"),
        ("attributes", "splits", [0, {"eval": "1"}], "does not fit"),
        ("tied", "second.weight", "absent", "not there"),
        ("tied", "first.weight", "first.bias", "twice"),
        ("tied", "second.weight", "first.bias", "does not have the shape"),
        ("preprocessing", "input_size", [10**9, 1, 1], "no valid 'preprocessing'"),
        ("preprocessing", "std", [math.nan], "no valid 'preprocessing'"),
        ("resolution", "pruned", [2], "no valid 'resolution'"),
    ],
)
def test_a_header_cannot_reach_beyond_data(opened, key, name, value, cause):
    data = edited(VERSION_1.read_bytes(), lambda header: header[key].update({name: value}))
    with pytest.raises(AmcError, match=cause):
        opened(data).restore(holding(Net(), **one_of_each_coding()))


def mutate_bytes(data, rng):
    """Mostly the records, since a changed header seldom inflates."""
    body, start = bytearray(data[9:-4]), File(data).records_start - 9
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(start if rng.random() < 0.9 else 0, len(body))
        new = rng.choice(
            [rng.randbytes(1), number(rng.randrange(7)), number(2 ** rng.randrange(35))]
        )
        body[at : at + rng.choice([0, 1, 1, 1, 1, 4])] = new
    return sealed(bytes(body))


def mutate_header(data, rng):
    values = [None, True, -1, 3, 10**400, 0.5, math.nan, "", "\n", "\ud800", [], {}, [[1], None]]
    values += ["conv", "conv.weight", "gain", "splits", "bn.num_batches_tracked", "a.b", [None] * 2]
    values += [{"tuple": 1}, {"float": 10**400}, {"dict": [[[], 1]]}, {"float": "\n"}]

    def change(node):
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        value = copy.deepcopy(rng.choice(values))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
            change(node[key])
        elif rng.random() < 0.2:
            del node[key]
        elif isinstance(node, dict) and isinstance(value, str) and rng.random() < 0.5:
            node[value] = node.pop(key)
        else:
            node[key] = value

    return edited(data, change)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header])
def test_fuzzed_files_with_a_valid_checksum_open_or_are_refused(opened, mutate):
    rng, data = random.Random(0), VERSION_1.read_bytes()
    architecture, causes = holding(Net(), **one_of_each_coding()), []
    for _ in range(1000):
        try:
            checkpoint = opened(mutate(data, rng))
            assert isinstance(checkpoint.original_preprocessing, dict)
            checkpoint.restore(architecture)
        except AmcError as error:
            causes.append(str(error))
    assert all(cause.isprintable() and "checksum does" not in cause for cause in causes)
    assert 100 < len(causes) < 900
