"""A new format is one class and one line of the registry."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import amc
from amc.cli.parsing import parse
from amc.exporting import formats
from amc.exporting.formats.base import Format
from amc.exporting.writer import export


class Matrix(Format):
    file = "model.json"

    def write(self, source, path):
        path.write_text(json.dumps({"weight": source.model.weight.tolist(), **source.metadata}))

    def open(self, source, path):
        weight = torch.tensor(json.loads(path.read_text())["weight"])
        return lambda batch: [batch @ weight.T]

    def read_metadata(self, path):
        return json.loads(path.read_text())


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(formats, "Matrix", Matrix, raising=False)
    monkeypatch.setitem(formats.FORMATS, "matrix", "amc.exporting.formats:Matrix")
    torch.manual_seed(0)


def as_matrix(model, folder):
    return export(model, lambda net, x: net(x), torch.randn(2, 5), folder, ["matrix"])


def test_a_registered_format_is_written_and_replaces_only_its_own_files(tmp_path):
    assert parse(["export", "run", "--formats", "matrix"]).formats == ("matrix",)
    for model in (nn.Linear(5, 3, bias=False), nn.Linear(5, 7, bias=False)):
        [written] = as_matrix(model, tmp_path)
        assert list(tmp_path.iterdir()) == [written.path]
        assert json.loads(written.path.read_text())["weight"] == model.weight.tolist()
    written.path.write_text("{}")
    with pytest.raises(amc.AmcError, match="not an earlier export"):
        as_matrix(model, tmp_path)


def test_a_registered_format_is_checked_against_the_model(tmp_path):
    with pytest.raises(amc.AmcError, match="differ from the model's"):
        as_matrix(nn.Linear(5, 3, bias=True), tmp_path)
    assert not any(tmp_path.iterdir())


def test_the_help_lists_the_formats_without_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "amc", "export", "--help"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "{onnx,pt2,int8}" in done.stdout
    assert "torch" not in done.stderr.split()
