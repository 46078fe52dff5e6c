"""Labels in tables and arrays, and pixels of more than 8 bits."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from amc.data.datasets import from_object
from amc.envs.adapters import resolve

NAMES = ("a.png", "b.png", "c.png", "d.png")
RAMP = np.arange(64, dtype=np.uint16).reshape(8, 8) * 4


def read(data, classes=3, test=False):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, classes))
    samples = resolve(model, input_size=8, mean=0, std=1).samples(data, test)
    batch = samples.batch()
    x, y = (batch, None) if isinstance(batch, torch.Tensor) else batch
    return (x * 255).round(), y, " ".join(samples.notes)


def folder(root, table=None, names=NAMES):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(root / name)
    if table is not None:
        (root / "labels.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    return root


@pytest.mark.parametrize(
    "table",
    [
        "file,label\nd.png,0\nc.png,1\nb.png,0\na.png,2\n",
        "a.png,2\nb.png,0\nc.png,1\nd.png,0",
        "gone.png,cat\na.png,owl\nb.png,cat\nc.png,dog\nd.png,cat",
        "\ufeffsep=;\r\nMy birds;2024\r\n\r\nClass;File;\r\nowl;A.PNG;\r\ncat;b.png\r\n;;\r\n"
        "dog;c.png\r\ncat ; d.png\r\n4 in all;Total\r\n",
        ",image_id,width,species\n0,a,8,owl\n1,b,8,cat\n2,c,8,dog\n3,d,8,cat\n",
        'path\tnote\tlabel\nC:\\x\\a.png\t"a, b"\t3\n./b.png\t\t1\n/y/c.png\t\t2\nd.png\t\t1\n',
    ],
)
def test_a_table_as_people_save_it(table, tmp_path):
    _, y, notes = read(folder(tmp_path, table))
    assert y.dtype == torch.int64 and y.tolist() == [2, 0, 1, 0] and "labels.csv" in notes


def test_numbered_files_are_not_matched_with_the_index(tmp_path):
    table = ",id,label\n0,2,0\n1,0,1\n2,1,2\n"
    assert read(folder(tmp_path, table, ["00.png", "01.png", "02.png"]))[1].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("table", "classes", "expected"),
    [
        ("file,label\na.png,7\nb.png,11", 12, [7, 11]),
        ("file,label\na.png,7\nb.png,999", 1000, [7, 999]),
        ("file,label\na.png,owl\nb.png,cat\nelsewhere.png,dog", 3, [2, 0]),
        ("file,label\na.png,1.0\nb.png,0.0", 2, [1.0, 0.0]),
        ("file;age\na.png;-1,5\nb.png;20", 1, [-1.5, 20.0]),
        ("file,cat,dog\na.png,0,1\nb.png,1,1", 2, [[0.0, 1.0], [1.0, 1.0]]),
    ],
)
def test_numbers_in_a_table_keep_their_values(table, classes, expected, tmp_path):
    y = read(folder(tmp_path, table, NAMES[:2]), classes)[1]
    torch.testing.assert_close(y, torch.tensor(expected))


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ("file,colour,shape\na.png,red,box\nb.png,tan,ball", "columns colour, shape"),
        ("file,p,q\na.png,0,1\nb.png,1,1", "columns p, q"),
        ("file,label\na.png,0\nb.png,", "no label for 1 of 2 images"),
        ("file,label\na.png,0\nb.png,1\na.png,2", "line 4 gives a.png a second label"),
        ("file,label\na.png,0\nb.png,3", "the model has 3 classes"),
        ("file,label\na.png,0,5\nb.png,1,5", "more cells than the header"),
        ("file;label\na.png;1,234\nb.png;2", "decimals or thousands"),
        ("file,label\na.png,0\nb.png,#N/A\nc.png,1", "no label for 1 of 2 images"),
        ("file,age\na.png,0.5\nb.png,12 y", "'12 y' in column age"),
        ("file,label\nx.png,0", "no column"),
        ("file\na.png\nb.png", "no column of labels"),
        ("", "no column"),
        ("file,label\na.png,0".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_table_that_is_not_used_is_explained(table, reason, tmp_path):
    _, y, notes = read(folder(tmp_path, table, NAMES[:2]))
    assert y is None and reason in notes


def test_each_split_takes_its_own_rows(tmp_path):
    names = ["train/a.png", "train/b.png", "val/a.png", "val/b.png"]
    folder(tmp_path, "train/a.png,0\ntrain/b.png,1\nval/a.png,2\nval/b.png,0", names)
    assert [read(tmp_path, test=test)[1].tolist() for test in (False, True)] == [[0, 1], [2, 0]]
    folder(tmp_path, "a.png,0\nb.png,1", names)
    _, y, notes = read(tmp_path, test=True)
    assert y is None and "may mean" in notes
    (tmp_path / "labels.csv").rename(tmp_path / "train.csv")
    assert read(tmp_path)[1].tolist() == [0, 1] and read(tmp_path, test=True)[1] is None


@pytest.mark.parametrize("given", ["", "images"])
def test_a_table_beside_the_folder_of_images(given, tmp_path):
    folder(tmp_path, "a.png,2\nb.png,1", ["images/a.png", "images/b.png"])
    assert read(tmp_path / given)[1].tolist() == [2, 1]


def test_class_folders_win_and_other_files_are_named(tmp_path):
    _, y, notes = read(folder(tmp_path, "p/a.png,1\nq/a.png,0", ["p/a.png", "q/a.png"]), 2)
    assert y.tolist() == [0, 1] and "differ from" in notes
    (tmp_path / "labels.csv").rename(tmp_path / "labels.xlsx")
    assert "labels.xlsx is not read" in read(tmp_path, 2)[2]


@pytest.mark.parametrize(
    "keys", ["x labels", "X Y", "images targets", "arr_0 arr_1", "x_test y_test", "data label"]
)
@pytest.mark.parametrize(
    "y", [np.array([2, 0, 1], ">i2"), ["owl", "cat", "dog"], [b"c", b"a", b"b"]]
)
def test_the_usual_names_in_an_npz(keys, y, tmp_path):
    arrays = np.zeros((3, 8, 8), np.uint8), y
    np.savez(tmp_path / "d.npz", **dict(zip(keys.split(), arrays, strict=True)))
    assert read(tmp_path / "d.npz")[1].tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"labels": [0, 1], "targets": [1, 0]}, "labels or targets"),
        ({"digits": [0, 1]}, "digits"),
        ({"labels": ["a", "b", "c"]}, "for 2 samples"),
        ({"labels": np.array([{}, {}])}, "cannot read labels"),
    ],
)
def test_arrays_that_are_not_used_are_explained(arrays, reason, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros((2, 8, 8), np.uint8), **arrays)
    _, y, notes = read(tmp_path / "d.npz")
    assert y is None and reason in notes


@pytest.mark.parametrize("dtype", [">f4", ">f8", np.longdouble])
def test_floats_of_any_byte_order_and_width(dtype, tmp_path):
    x, y = np.arange(384).reshape(2, 3, 8, 8), np.eye(3)[[2, 0]]
    np.savez(tmp_path / "d.npz", x=x.astype(dtype), y=y.astype(dtype))
    inputs, targets, _ = read(tmp_path / "d.npz")
    assert (inputs / 255).tolist() == x.tolist() and targets.tolist() == y.tolist()
    assert from_object((x.astype(dtype), np.array([1, 2], ">i8"))).batch()[1].tolist() == [1, 2]


def colour_png(path, pixels):
    """Pillow writes no 16-bit colour. The rows use the filter that subtracts the row above."""
    rows = pixels.astype(">u2").reshape(8, -1).view(np.uint8)
    data = b"".join(b"\2" + row.tobytes() for row in np.diff(rows, axis=0, prepend=np.uint8(0)))
    chunks = [b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(data)]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in [*chunks, b"IEND"]
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_one_scale_serves_the_whole_data_set(bits, tmp_path):
    for name in ("train", "val"):
        (tmp_path / name).mkdir()
    shift, colour = bits - 8, np.stack([RAMP, RAMP.T, RAMP // 2], -1)
    Image.fromarray(RAMP << shift).save(tmp_path / "train/a.png")
    Image.fromarray((RAMP << shift).astype(">u2")).save(tmp_path / "train/b.tif")
    Image.fromarray(RAMP.astype(np.uint8)).save(tmp_path / "train/c.png")
    colour_png(tmp_path / "train/d.png", colour << shift)
    Image.fromarray(RAMP // 16 << shift).save(tmp_path / "val/dark.png")
    x, _, notes = read(tmp_path)
    assert x[:3, 0].tolist() == [RAMP.tolist()] * 3
    assert x[3].permute(1, 2, 0).tolist() == colour.tolist()
    assert (f"use {bits} bits" in notes) == (bits < 16)
    assert read(tmp_path / "val")[0][0, 0].tolist() == (RAMP // 16).tolist()


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_deep_image_is_turned_upright(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(np.rot90(RAMP << 4)).save(tmp_path / name, exif=exif)
    assert read(tmp_path)[0][0, 0].tolist() == RAMP.tolist()
