"""Output that cannot be written, and commands for the platform's shell."""

import ntpath
import os
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import amc
from amc.cli import _open, advice, main
from amc.cli.parsing import parse
from amc.errors import command_line

NET = """
from torch import nn

def build():
    print("The user's own code prints too.", flush=True)
    return nn.Sequential(nn.Linear(5, 19), nn.ReLU(), nn.Linear(19, 3))
"""


def unwritable(kind):
    if kind == "No space left on device":
        if not Path("/dev/full").exists():
            pytest.skip("needs /dev/full")
        return Path("/dev/full").open("w")
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


@pytest.mark.parametrize("cause", ["No space left on device", "Broken pipe", "stderr too"])
def test_a_run_is_saved_though_its_output_is_lost(cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 19), nn.ReLU(), nn.Linear(19, 3))
    Path("net.py").write_text(NET)
    torch.save(model.state_dict(), "net.pt")
    np.savez("data.npz", x=3 * torch.randn(64, 5).numpy())
    line = "train --model net.py:build --weights net.pt --data data.npz --out run --flops 0.9"
    with (
        unwritable(cause) as stream,
        redirect_stdout(stream),
        redirect_stderr(stream if cause == "stderr too" else sys.stderr),
    ):
        assert main([*line.split(), "--agent", "uniform", "--no-recover"]) == 1
    assert amc.load("run", model)[0].out_features < 19
    expected = f"amc: error: cannot write to stdout: {cause}; the run is saved in run\n"
    assert capsys.readouterr().err == ("" if cause == "stderr too" else expected)


def test_python_adds_nothing_to_the_line_as_it_exits():
    with unwritable("Broken pipe") as stream:
        command = [sys.executable, "-m", "amc", "--help"]
        done = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and "cannot write to stdout: Broken pipe" in done.stderr


def test_a_posix_shell_gets_the_words_back(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    words = ["amc", "it's mine", "$HOME", "", "a&b"]
    assert shlex.split(command_line(*words)) == words


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\runs\net.py:Net", r"C:\runs\net.py:Net"),
        (r"D:\it's mine", '"D:\\it\'s mine"'),
        ("R&D(2)", '"R&D(2)"'),
        ("my runs\\", '"my runs\\\\"'),
        ("", '""'),
    ],
)
def test_windows_gets_double_quotes(word, quoted, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command_line("amc", word) == f"amc {quoted}"


def test_a_resumed_run_may_have_its_data_on_another_drive(monkeypatch):
    argv = ["train", "--model", "resnet20", "--data", r"D:\images"]
    with _open(parse(argv)) as request, monkeypatch.context() as patch:
        resumed = parse(["train", "--resume", "run"])
        patch.setattr(os.path, "relpath", lambda path: ntpath.relpath(path, r"C:\work"))
        assert r"D:\images" in advice.command_of(resumed, request)
