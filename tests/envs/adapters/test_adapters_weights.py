"""Weights files as users have them."""

import argparse
import collections
import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchvision import models

from amc.envs.adapters import rebuild, resolve
from amc.envs.adapters.families.builtin import LeNet5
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
        lambda s: {"state_dict": {**prefixed(s, "model."), "ce.weight": torch.ones(4)}},
        lambda s: {"state_dict": {**s, "criterion.pos_weight": torch.ones(4)}, "dir": Path("a")},
        lambda s: {"model": s, "ema": {key: value.clone() for key, value in s.items()}},
        lambda s: {"generator": s, "critic": nn.Linear(2, 2).state_dict(), "ema": None},
        lambda s: {"net": s, "loss": nn.CrossEntropyLoss(torch.ones(4)), "log": np.arange(3)},
        lambda s: [{"run": {"weights": s}}, collections.defaultdict(list, a=[1]), {1, 2}],
        lambda s: {"model": s, "last": collections.deque([1, 2]), "seed": torch.get_rng_state()},
    ],
)
def test_torch_files(pack, tmp_path):
    torch.save(pack(net(0).state_dict()), tmp_path / "w.pth")
    assert same(resolve(net(1), tmp_path / "w.pth").build(), net(0))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol(protocol, zipped, tmp_path, recwarn):
    state = net(0).bfloat16().state_dict(keep_vars=True)
    content = {"model": state, "best": np.float32(1), "dir": Path("a"), "loss": nn.MSELoss()}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(content, tmp_path / "w.pth", **options)
    recwarn.clear()
    assert same(resolve(net(1), tmp_path / "w.pth").build(), net(0).bfloat16().float())
    assert not recwarn


def test_numpy_1_scalars(tmp_path):
    path = tmp_path / "w.pth"
    content = {"model": net(0).state_dict(), "best": np.float64(1)}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in path.read_bytes()
    assert same(resolve(net(1), path).build(), net(0))


def test_an_averaged_model(tmp_path):
    torch.save(AveragedModel(net(0)).state_dict(), tmp_path / "w.pth")
    assert same(resolve(net(1), tmp_path / "w.pth").build(), net(0))


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_that_a_file_names_is_imported_or_run(protocol, tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "my_options.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    options = type("Options", (), {"__module__": "my_options"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "my_options", types.SimpleNamespace(Options=options))
        content = {"model": net(0).state_dict(), "a": Touch(), "b": options()}
        torch.save(content, tmp_path / "w.pth", pickle_protocol=protocol)
    assert same(resolve(net(1), tmp_path / "w.pth").build(), net(0))
    assert not (tmp_path / "ran").exists() and "my_options" not in sys.modules


@pytest.mark.parametrize(
    ("pack", "keys"),
    [
        (lambda a, b: {"state_dict": a, "state_dict_ema": b}, ["state_dict", "state_dict_ema"]),
        (lambda a, b: {"model": a, "ema": {"module": b, "updates": 3}}, ["model", "ema.module"]),
        (lambda a, b: {"model": a, "swa": prefixed(b, "module.")}, ["model", "swa"]),
        (lambda a, b: {"model": a, "ema": net(2)}, ["model", "ema"]),
        (lambda a, b: {**a, "ema": b}, [".", "ema"]),
        (lambda a, b: a | prefixed(b, "ema."), [".", "ema"]),
        (
            lambda a, b: {"state_dict": prefixed(a, "net.") | prefixed(b, "net_ema.module.")},
            ["state_dict.net", "state_dict.net_ema"],
        ),
    ],
)
def test_several_sets_of_weights_are_listed_and_each_choice_works(pack, keys, tmp_path):
    path = tmp_path / "12:30.pth"
    torch.save(pack(net(0).state_dict(), net(2).state_dict()), path)
    with pytest.raises(AmcError, match="several sets") as error:
        resolve(net(1), path).build()
    choices = re.findall(r"--weights (\S+)", str(error.value))
    assert choices == [f"{path}:{key}" for key in keys]
    for choice, seed in zip(choices, (0, 2), strict=True):
        assert same(resolve(net(1), Path(choice).absolute()).build(), net(seed))


@pytest.mark.parametrize(
    "pack",
    [
        lambda s: {"model": s, "ema": {"shadow_params": list(net(2).parameters())}},
        lambda s: {"model": s, "ema": dict(net(2).named_parameters())},
        lambda s: prefixed(s, "model.") | prefixed(nn.Linear(4, 2).state_dict(), "head."),
    ],
)
def test_weights_are_left_out_only_when_asked(pack, tmp_path):
    torch.save(pack(net(0).state_dict()), tmp_path / "w.pth")
    with pytest.raises(AmcError, match=r"also holds (ema|head)\..*w\.pth:model$"):
        resolve(net(1), tmp_path / "w.pth").build()
    assert same(resolve(net(1), tmp_path / "w.pth:model").build(), net(0))


def test_a_key_may_be_short_but_must_exist(tmp_path):
    plain, averaged = LeNet5(3), LeNet5(5)
    state = prefixed(plain.state_dict(), "net.") | prefixed(averaged.state_dict(), "ema.")
    torch.save({"state_dict": state}, tmp_path / "w.ckpt")
    assert same(resolve("lenet5", tmp_path / "w.ckpt:ema").build(), averaged)
    with pytest.raises(AmcError, match="several sets"):
        resolve("lenet5", tmp_path / "w.ckpt")
    with pytest.raises(AmcError, match=r"under emma; .* state_dict\.net, state_dict\.ema"):
        resolve("lenet5", tmp_path / "w.ckpt:emma")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.jit.save(torch.jit.script(net(0)), path), "it is TorchScript"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: save_file(net(0).state_dict(), path), "must end in .safetensors"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "torch.save did not write it"),
    ],
)
def test_other_formats_are_named(write, cause, tmp_path):
    write(tmp_path / "w.pt")
    with pytest.raises(AmcError, match=cause):
        Weights(tmp_path / "w.pt")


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
