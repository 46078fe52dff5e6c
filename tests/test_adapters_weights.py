"""Weights files as users have them."""

import argparse

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torchvision import models

from amc.envs.adapters import rebuild, resolve
from amc.envs.adapters.builtin import LeNet5
from amc.envs.adapters.weights import Weights
from amc.errors import AmcError


def net(seed, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, width, 1), nn.BatchNorm2d(width))


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def same(model, other):
    first, second = model.state_dict(), other.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize(
    "pack",
    [
        lambda s: s,
        lambda s: {"state_dict": prefixed(s, "module."), "best": np.float64(91.7)},
        lambda s: {"model": prefixed(s, "_orig_mod.module."), "args": argparse.Namespace(lr=1)},
        lambda s: {"state_dict": prefixed(s, "model."), "epoch": 3},
        lambda s: {key.replace("0.", "0.module."): value for key, value in s.items()},
        lambda s: {key: value.double() for key, value in s.items() if "tracked" not in key},
        lambda s: {**s, "0.total_ops": torch.zeros(1)},
    ],
)
def test_torch_files(pack, tmp_path):
    torch.save(pack(net(0).state_dict()), tmp_path / "w.pth")
    assert same(resolve(net(1), tmp_path / "w.pth").build(), net(0))


def test_a_file_saved_on_a_gpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(net(0).state_dict(), tmp_path / "w.pth")
    assert b"cuda:3" in (tmp_path / "w.pth").read_bytes()
    assert same(resolve(net(1), tmp_path / "w.pth").build(), net(0))


def test_safetensors_with_a_shared_layer(tmp_path):
    saved, fresh = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(saved, tmp_path / "w.safetensors")
    assert same(resolve(fresh, tmp_path / "w.safetensors").build(), saved)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (net(0, 5).state_dict(), r"0.weight is \(5, 3, 1, 1\) in the file and \(4, 3, 1, 1\)"),
        (net(0)[:1].state_dict(), "1.weight is missing"),
        ({**net(0).state_dict(), "2.bias": torch.ones(1)}, "2.bias is not in the model"),
        ({**net(0).state_dict(), "1.bias": torch.full((4,), torch.nan)}, "NaN in 1.bias"),
        ({"weights": {}, "epoch": 1}, "its keys are weights, epoch"),
        ([1, 2], "holds a list"),
        (net(0), r"pickled torch\.nn.*state_dict"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(content, message, tmp_path):
    torch.save(content, tmp_path / "w.pth")
    model = net(1)
    with pytest.raises(AmcError, match=message):
        Weights(tmp_path / "w.pth").load_into(model)
    assert same(model, net(1))


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04 cut short"])
def test_damaged_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AmcError, match=f"cannot read .*{name}"):
        resolve(net(0), tmp_path / name)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("lenet5", lambda: LeNet5(5)),
        ("timm:test_resnet", lambda: timm.create_model("test_resnet", num_classes=5)),
        ("torchvision:squeezenet1_1", lambda: models.squeezenet1_1(num_classes=5)),
        ("torchvision:mnasnet0_5", lambda: models.mnasnet0_5(num_classes=5)),
    ],
)
def test_the_users_own_classes(name, make, tmp_path):
    mine, path = make(), tmp_path / "w.safetensors"
    save_file(prefixed(mine.state_dict(), "module."), path)
    adapter = resolve(name, path)
    assert adapter.source["num_classes"] == 5 and same(adapter.build(), mine)
    rebuild(adapter.source, adapter.preprocessing, False).build().load_state_dict(mine.state_dict())
    with pytest.raises(AmcError, match="give --weights"):
        rebuild(adapter.source, adapter.preprocessing, True)
