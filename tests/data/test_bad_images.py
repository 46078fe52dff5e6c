"""Image files that cannot be read are named and counted, and a run goes on without them."""

import io
import shutil
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.image_folders import classifier, fill, reader, values
from support.runs import Notes

import amc
from amc.data import files
from amc.data.reading import passing_over_bad, read_ahead
from amc.envs.adapters import task_of
from amc.model.kinds import Classes
from amc.workflows.measure import measure


def encoded(kind, size=(64, 64), dtype=np.uint8):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=size).astype(dtype)).save(
        file, kind
    )
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header gives this size."""
    png = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (encoded("JPEG")[:-200], "truncated"),
        (encoded("PNG")[:-200], "truncated"),
        (encoded("TIFF", dtype=np.float32), "32-bit"),
        (claiming(14_000, 13_000), "limit"),
        (claiming(3_000_000, 1), "so thin"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_moves_no_label(content, cause, tmp_path, recwarn):
    fill(tmp_path, "a/1.png", "b/1.png", "c/1.png")
    for file in (tmp_path / "a/0.jpg", tmp_path / "loose.jpg"):
        file.symlink_to("gone") if content is None else file.write_bytes(content)
    samples = classifier().samples(tmp_path)
    x, y = samples.batch()
    assert values(x) == y.tolist() == [0, 1, 2]
    [note] = samples.notes
    assert all(part in note for part in ("2 of 5", "0.jpg", "loose.jpg", cause)) and not recwarn


def test_the_limit_on_pixels_holds_where_pillows_is_lifted(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    (fill(tmp_path, "a.png") / "b.png").write_bytes(claiming(14_000, 13_000))
    assert "14000×13000 is over the limit" in classifier().samples(tmp_path).notes[0]


def test_a_run_gives_the_model_that_it_would_without_the_bad_files(
    tiny_net, tiny_images, tmp_path, caplog
):
    clean, dirty = tmp_path / "clean", tmp_path / "dirty"
    clean.mkdir()
    for i, x in enumerate((tiny_images[:64] * 30 + 128).clamp(0, 255).byte()):
        Image.fromarray(x.permute(1, 2, 0).numpy()).save(clean / f"{i:02}.png")
    shutil.copytree(clean, dirty)
    for name in ("0.png", "31x.jpg"):
        (dirty / name).write_bytes(encoded("PNG")[:100])
    options = {"input_size": 8, "mean": 0.5, "std": 0.12, "agent": "uniform", "recover": False}
    a, b = (amc.prune(tiny_net, data, **options) for data in (clean, dirty))
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), atol=0, rtol=0)
    assert a.summary.models == b.summary.models and b.summary.counts["samples"] == 64
    assert "Skipped 2 of 66" in caplog.text


@pytest.mark.parametrize("checked", [0, 100])
def test_a_folder_that_is_mostly_bad_is_refused(checked, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHECKED_FILES", checked)
    for name in "bc":
        (fill(tmp_path, "a.png") / f"{name}.png").touch()
    with pytest.raises(amc.AmcError, match=r"2 of 3 images cannot be read, such as .*b\.png"):
        classifier().samples(tmp_path)


@pytest.fixture
def late(tmp_path, monkeypatch):
    """Twelve images in three classes, of which 3, 4 and 5 are found to be bad only when used."""
    monkeypatch.setattr(files, "CHECKED_PIXELS", 0)
    names = [f"{'abc'[i // 4]}/{i:02}.png" for i in range(12)]
    fill(tmp_path, *names)
    for name in names[3:6]:
        (tmp_path / name).write_bytes(encoded("PNG")[:100])
    return classifier().samples(tmp_path)


def test_a_late_one_gives_way_to_another_of_its_batch_with_that_ones_label(late):
    notes = Notes()
    for _ in range(2):
        x, y = passing_over_bad(late, notes)[[3, 9, 4, 7]].batch()
        assert (values(x), y.tolist()) == ([9, 7, 9, 7], [2, 1, 2, 1])
    assert values(late[4:6].batch()[0]) == [0, 0]
    read_ahead([late], notes, "read")
    first, second = notes
    assert "2 of 12" in first and "03.png" in first and "04.png" in first
    assert "3 of 12" in second and "05.png" in second and "03.png" not in second


def test_a_late_one_is_not_measured(late, monkeypatch):
    monkeypatch.setattr(amc.workflows.measure, "MAX_BATCH", 2)
    adapter, notes = reader([0, 0, 1, 0, 0, 0, 1, 1, 2, 2, 2, 0]), Notes()
    model = adapter.build()
    figures = measure(
        replace(task_of(adapter), kind=Classes()),
        model,
        {"same": model},
        late,
        torch.device("cpu"),
        notes,
    )
    assert [each.score for each in figures.values()] == [7 / 9] * 2
    assert len(late.without_skipped()) == 9 and "3 of 12" in notes[0]


def test_a_folder_that_vanishes_is_an_error(late, tmp_path):
    shutil.rmtree(tmp_path)
    with pytest.raises(amc.AmcError, match="cannot be read"):
        late[2:].batch()
