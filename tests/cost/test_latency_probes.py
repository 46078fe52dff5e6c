"""Probes that are timed on another machine, and the sheet that comes back."""

import csv
import json
import runpy
import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

from amc.cost.latency import Runtime, fit, probe_timings, write_probes
from amc.cost.latency.sheet import read_sheet
from amc.errors import AmcError
from amc.graph import trace
from amc.model.traced import TracedModel

RUNTIME = Runtime(batch=3)
EXAMPLE = torch.zeros(2, 3, 8, 8), torch.arange(2)
MODEL = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 1))
SHEET = "file,milliseconds\noriginal.onnx,8\nstep8.onnx,5\nstep4.onnx,8\nstep1.onnx,9\n"


def forward(model, batch):
    return model(batch[0])


@pytest.fixture(scope="module")
def graph():
    return trace(MODEL, forward, EXAMPLE)


@pytest.fixture(scope="module")
def written(graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "probes"
    write_probes(folder, RUNTIME, MODEL, forward, EXAMPLE, graph)
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "probes")


def bring_back(folder, graph, runtime=RUNTIME):
    original = TracedModel(MODEL, graph, torch.device("cpu"), EXAMPLE)
    return fit(graph, runtime.batch, probe_timings(runtime, original, forward, folder))[0]


def test_the_folder_times_itself_without_this_package(folder, monkeypatch):
    for file in folder.iterdir():
        assert str(Path(__file__).parent).encode() not in file.read_bytes()
    (node,) = onnxruntime.InferenceSession(folder / "original.onnx").get_inputs()
    assert node.shape == [3, 3, 8, 8]

    for name in [name for name in sys.modules if name.partition(".")[0] == "amc"]:
        monkeypatch.setitem(sys.modules, name, None)
    runpy.run_path(folder / "time_probes.py", run_name="__main__")
    filled = (folder / "timings.csv").read_text()
    rows = list(csv.DictReader(filled.splitlines()))
    assert {row["file"] for row in rows} == {file.name for file in folder.glob("*.onnx")}
    assert all(float(row["milliseconds"]) > 0 for row in rows)
    with pytest.raises(SystemExit, match="already filled in"):
        runpy.run_path(folder / "time_probes.py", run_name="__main__")
    assert (folder / "timings.csv").read_text() == filled


def test_timings_come_back_as_a_model(folder, graph):
    (folder / "timings.csv").write_text(SHEET)
    for file in folder.glob("*.onnx"):
        file.unlink()
    latency = bring_back(folder, graph)
    assert latency.widths(graph.groups[0]) == (8, 16)
    assert latency.cost(graph)([[8], [16]]) == pytest.approx([5e6, 8e6], rel=0.01)


def test_a_folder_from_0_3_0_serves_a_model_whose_operators_it_listed_otherwise(folder):
    (folder / "timings.csv").write_text(SHEET)
    graph = trace(MODEL, lambda model, batch: forward(model, batch).nonzero(), EXAMPLE)
    with pytest.raises(AmcError, match="another model"):
        bring_back(folder, graph)
    manifest = json.loads((folder / "probes.json").read_text())
    del manifest["plain"]
    (folder / "probes.json").write_text(json.dumps(manifest))
    assert bring_back(folder, graph).widths(graph.groups[0]) == (8, 16)


def test_a_folder_for_something_else_is_refused(folder, graph):
    with pytest.raises(AmcError, match=r"line 2: original\.onnx has no time"):
        bring_back(folder, graph)
    with pytest.raises(AmcError, match="--batch 3"):
        bring_back(folder, graph, Runtime())
    with pytest.raises(AmcError, match="another model or input size"):
        bring_back(folder, trace(MODEL, forward, (torch.zeros(2, 3, 9, 9),)))
    with pytest.raises(AmcError, match="leave_alone"):
        bring_back(folder, trace(MODEL, forward, EXAMPLE, ["0"]))
    with pytest.raises(AmcError, match="never overwritten"):
        write_probes(folder, RUNTIME, MODEL, forward, EXAMPLE, graph)
    with pytest.raises(AmcError, match="probes are ONNX files"):
        write_probes(folder / "new", Runtime("torch"), MODEL, forward, EXAMPLE, graph)
    (folder / "probes.json").write_text("[]")
    with pytest.raises(AmcError, match="damaged"):
        bring_back(folder, graph)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("", r"no row for step8\.onnx"),
        ("step8.onnx,5\nstep8,6", "line 4: step8.onnx has a second row"),
        ("step8.onnx,5,25", "line 3 has more cells"),
        ('step8.onnx,"5,250"', "line 3: the comma in 5,250"),
        ("step8.onnx,5000", "cannot take 5000 ms"),
        ("step8.onnx,0.005", "cannot take 0.005 ms"),
        ("step8.onnx,2", "contradict each other"),
        *((f"step8.onnx,{x}", f"line 3: '{x}'") for x in ("0", "-5", "nan", "1e999", "5 s")),
    ],
)
def test_a_nonsensical_row_is_named(folder, graph, row, cause):
    (folder / "timings.csv").write_text(SHEET.replace("step8.onnx,5", row))
    with pytest.raises(AmcError, match=cause):
        bring_back(folder, graph)


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffile,milliseconds\r\na.onnx,12.5\r\nb.onnx,3\r\n",
        "sep=;\nfile;milliseconds\na.onnx;12,5\nb.onnx;3,000\n",
        "Milliseconds\tFile\n3\tB\n12.5 ms\ta\n",
        'Pi 5,,\n\n,file, milliseconds,notes\n,"a.onnx", "12,5",warm\n,,\n,b.onnx,3E+00\n,sum,15',
    ],
)
def test_spreadsheets_are_read(tmp_path, text):
    (path := tmp_path / "timings.csv").write_bytes(text.encode())
    assert read_sheet(path, ["a.onnx", "b.onnx"]) == [12.5, 3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,milliseconds\na,1\nb,2".encode("utf-16"), "UTF-8"),
        (b"file,seconds\na,1\nb,2", "one named milliseconds"),
        (b"file;milliseconds\na;1.200\nb;2,5", "decimals or thousands"),
    ],
)
def test_an_ambiguous_sheet_is_refused(tmp_path, content, cause):
    (path := tmp_path / "timings.csv").write_bytes(content)
    with pytest.raises(AmcError, match=cause):
        read_sheet(path, ["a.onnx", "b.onnx"])
