"""An adapter may load or train in `build`, so each verb calls it once."""

import pytest
import torch
from PIL import Image
from support.runs import same_weights

import amc
from amc.envs.adapters import resolve
from amc.result import Result
from amc.workflows.evaluate import evaluate
from amc.workflows.inspect import _traced


@pytest.fixture
def folder(tiny_net, tmp_path):
    """Images in a folder for each class, which the model is asked about."""
    generator = torch.Generator().manual_seed(0)
    colours = 0.8 * torch.rand(96, 3, 1, 1, generator=generator)
    pixels = (255 * (colours + 0.2 * torch.rand(96, 3, 8, 8, generator=generator))).byte()
    logits = tiny_net((pixels / 255 - 0.5) / 0.1)
    for label in range(logits.shape[1]):
        (tmp_path / f"images/{label}").mkdir(parents=True)
    for i, (image, label) in enumerate(zip(pixels, logits.argmax(1), strict=True)):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"images/{label}/{i}.bmp")
    return tmp_path / "images"


def test_each_verb_builds_once(tiny_net, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Result, "_report", lambda *_: None)
    builds, run = [], tmp_path / "run"

    class Counting(amc.Adapter):
        input_size, mean, std = 8, 0.5, 0.1

        def build(self):
            builds.append(1)
            return tiny_net

    mine, quick = Counting(), {"agent": "sensitivity", "test_data": folder}
    result = amc.prune(mine, folder, recover=False, out=run, **quick)
    assert len(builds) == 1 and result.summary.final.score is not None
    assert same_weights(result.original, tiny_net)
    for verb in (
        lambda: evaluate(run, folder, mine),
        lambda: amc.finetune(run, folder, model=mine, epochs=0.1),
        lambda: amc.compress(run, folder, model=mine, epochs=0, **quick),
        lambda: _traced(resolve(mine), folder),
    ):
        builds.clear()
        verb()
        assert len(builds) == 1
    assert result.adapter.build() is not result.original
