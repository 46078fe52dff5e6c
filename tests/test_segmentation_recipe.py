"""The manual's segmentation recipe, and what each verb makes of an adapter's own data."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import ROOT
from support.manual import commands, snippets
from support.oracle import fit_statistics

import amc
from amc.cli import main
from amc.result import Result

pytestmark = pytest.mark.usefixtures("short_plans")

PAGE = ROOT / "docs/adapters.md"
VARIANTS = """
class Untested(Roads):
    test_data = amc.Adapter.test_data

class Prepared(Roads):
    input_size, mean, std = 24, 0.5, 0.25
    score = amc.Adapter.score
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs commands beside the recipe's files: 64 pairs to train on, and 20 to test on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Result, "_report", lambda *_: None)
    monkeypatch.delitem(sys.modules, "net", raising=False)
    net = runpy.run_path(shutil.copy(ROOT / "examples/segmentation.py", "net.py"))
    torch.save(fit_statistics(net["UNet"](), net["shapes"](8, seed=0)[0]).state_dict(), "unet.pt")
    [code] = [code for code in snippets(PAGE) if "class Roads" in code]
    Path("segment.py").write_text(code.replace("(256, 256)", "(24, 24)") + VARIANTS)
    for part, count in (("train", 64), ("val", 20)):
        for kind in ("images", "masks"):
            Path("roads", part, kind).mkdir(parents=True)
        for i, (image, mask) in enumerate(zip(*net["shapes"](count, seed=count), strict=True)):
            pixels = (64 * image + 128).clamp(0, 255).byte().permute(1, 2, 0)
            mask[0] = 255
            Image.fromarray(pixels.numpy()).save(f"roads/{part}/images/{i}.jpg")
            Image.fromarray(mask.byte().numpy()).save(f"roads/{part}/masks/{i}.png")

    def run(line, status=0):
        found, output = main(line.split()), " ".join("".join(capsys.readouterr()).split())
        assert found == status, output
        return output

    yield run
    sys.modules.pop("net", None)


def test_the_recipe_measures_on_its_test_data(cli):
    train, evaluate, export = (" ".join(x) for x in commands(PAGE) if "segment.py:Roads" in x)
    output = cli(f"{train} --agent uniform")
    assert "mIoU" in output and "20 samples of the test data" in output
    assert output.endswith(evaluate) and "test_data()" not in output
    assert "Measured on 20 samples." in cli(evaluate)
    assert "model.pt2" in cli(f"{export} --formats pt2")
    run, model = "checkpoints/roads", "segment.py:Roads"
    for result in (
        amc.finetune(run, model=model, epochs=0.2),
        amc.compress(run, model=model, size=0.3, agent="threshold", epochs=0),
    ):
        assert (result.summary.measured_on, result.summary.samples) == ("test", 20)


def test_without_test_data_the_advice_is_plain_and_works(cli):
    output = cli("train --model segment.py:Untested --agent uniform --no-recover --out run")
    assert "Next: give the adapter a test_data(), then" in output
    assert "64 samples. They are from the adapter's" in cli("eval run --model segment.py:Untested")
    for verb in ("eval", "export", "finetune", "compress"):
        refusal = cli(f"{verb} run --model segment.py:Roads --data roads", status=1)
        assert "an adapter with input_size, mean and std" in refusal
    assert "on 20 samples" in cli("eval run --model segment.py:Prepared --data roads")
