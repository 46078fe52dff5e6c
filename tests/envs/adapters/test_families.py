"""A model family is one file and one line of the registry."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import amc
from amc.envs.adapters import rebuild, resolve, task_of
from amc.envs.adapters.families import FAMILIES
from amc.envs.adapters.named import in_registry

TOY = """
from torch import nn

from amc.envs.adapters.named import NamedAdapter, unknown_model


class Toy(NamedAdapter):
    def __init__(self, name):
        self.name, self.model = name, f"toy:{name}"
        if self.model not in self.names():
            raise unknown_model(self.model, self.names())
        self.num_classes, self.published, self.input_size = 5, True, (3, 8, 8)

    @staticmethod
    def names():
        return ["toy:spinning_top"]

    def create(self, num_classes, pretrained):
        body = nn.Conv2d(3, 13, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*body, nn.Linear(13, num_classes))
"""


@pytest.fixture(autouse=True)
def toy_family(tmp_path, monkeypatch):
    (tmp_path / "toy_family.py").write_text(TOY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(FAMILIES, "toy:", "toy_family:Toy")
    yield
    sys.modules.pop("toy_family", None)


def test_a_new_family_is_pruned_saved_and_loaded_by_name(tmp_path):
    images = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    options = {"agent": "sensitivity", "recover": False, "device": "cpu"}
    result = amc.prune("toy:spinning_top", images, flops=0.6, **options)
    loaded = amc.load(result.save(tmp_path / "run"))
    assert loaded[0].out_channels < 13
    assert torch.equal(loaded(images), result.model(images))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("toy:spining_top", "did you mean toy:spinning_top"),
        ("spinning_top", "did you mean toy:spinning_top"),
        (":lenet5", "did you mean lenet5"),
        ("qqqq:qqqq", "lenet5, timm:NAME, torchvision:NAME, toy:NAME or file.py:NAME"),
    ],
)
def test_suggestions_follow_from_the_registry(name, advice):
    with pytest.raises(amc.AmcError, match=advice):
        resolve(name)


def test_a_family_is_imported_only_when_it_is_asked_for():
    assert all(map(in_registry, ["toy:anything", "lenet5", "resnet18"]))
    assert not any(map(in_registry, ["toy", "C:/runs/toy", "toy_family:Toy"]))
    assert "toy_family" not in sys.modules
    code = "import sys, amc.envs.adapters; print({'timm', 'torchvision'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_only_published_weights_are_known_to_give_logits(tmp_path):
    published = resolve("toy:spinning_top")
    save_file(published.create(3, False).state_dict(), tmp_path / "own.safetensors")
    retrained = resolve("toy:spinning_top", tmp_path / "own.safetensors")
    for adapter, known in (published, True), (retrained, False):
        for each in adapter, rebuild(adapter.source, adapter.preprocessing, pretrained=False):
            assert (task_of(each).is_logits is not None) == known
