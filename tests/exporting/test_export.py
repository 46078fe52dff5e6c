"""Exports: they match the model, run without this package, and hold nothing of the user's."""

import copy
import json
import logging
import subprocess
import sys
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support.networks import classifier, conv_bn
from support.oracle import fit_statistics
from torch import nn

import amc
from amc.data import Samples
from amc.exporting import writer as exporter
from amc.exporting.destination import default_folder
from amc.exporting.onnx_graph import feed, to_onnx
from amc.exporting.writer import export

PREPROCESSING = {"input_size": [3, 8, 8], "mean": [0.5, 0.5, 0.5]}


def first(model, batch):
    return model(batch[0])


def run(graph, inputs):
    return onnxruntime.InferenceSession(graph).run(None, inputs)


def operators(graph):
    return Counter(node.op_type for node in onnx.load_from_string(graph).graph.node)


def contents(path):
    if path.suffix != ".pt2":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


@pytest.fixture(scope="module")
def labelled(tiny_images):
    return Samples.of((tiny_images, torch.zeros(len(tiny_images), dtype=torch.long)))


@pytest.fixture(scope="module")
def net(tiny_images):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        model = classifier(conv_bn(3, 16, 3), depthwise, conv_bn(16, 32, 1), features=32)
    return fit_statistics(model, tiny_images).eval()


@pytest.fixture(scope="module")
def exported(net, labelled, tiny_images, tmp_path_factory):
    example = tiny_images[:2], torch.zeros(2, dtype=torch.long)  # a view of all the images
    folder = tmp_path_factory.mktemp("export") / "new"
    return export(
        net, first, example, folder, int8=True, samples=labelled, preprocessing=PREPROCESSING
    )


def test_the_files_run_without_this_package(exported, net, tiny_images):
    folder = exported[0].path.parent
    assert {file.name: file.stat().st_size for file in folder.iterdir()} == {
        each.path.name: each.bytes for each in exported
    }
    np.save(folder.parent / "x.npy", tiny_images[:5].numpy())
    code = """
import json, sys
sys.modules["amc"] = sys.modules["networks"] = None
import numpy, onnxruntime, torch
x, found, extras = numpy.load("x.npy"), {}, {"amc.preprocessing": ""}
module = torch.export.load("new/model.pt2", extra_files=extras).module()
outputs = [module(torch.tensor(x[:n])).tolist() for n in (1, 5)]
found["model.pt2"] = outputs, extras["amc.preprocessing"]
for name in ("model.onnx", "model.int8.onnx"):
    session = onnxruntime.InferenceSession("new/" + name)
    outputs = [session.run(["output"], {"input": x[:n]})[0].tolist() for n in (1, 5)]
    found[name] = outputs, session.get_modelmeta().custom_metadata_map["amc.preprocessing"]
print(json.dumps(found))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=folder.parent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    wanted = net(tiny_images[:5]).detach()
    for name, ((one, five), preprocessing) in json.loads(done.stdout).items():
        torch.testing.assert_close(torch.tensor(one), torch.tensor(five[:1]))
        assert (torch.tensor(five) - wanted).norm() < wanted.norm() * (0.1 if "8" in name else 1e-5)
        assert json.loads(preprocessing) == PREPROCESSING


def test_the_files_hold_no_paths_and_no_images(exported, tiny_images):
    places = Path(__file__).parent, Path(torch.__file__).parent, exported[0].path.parent.parent
    for each in exported:
        content = contents(each.path)
        assert not [place for place in places if str(place).encode() in content]
        assert b".py" not in content
        assert not [x for x in tiny_images if x[0, 0, :4].numpy().tobytes() in content]


def test_int8_is_integer_and_its_difference_is_true(exported, net, tiny_images):
    plain, program, int8 = exported
    assert max(plain.difference, program.difference) < 1e-5
    wanted = net(tiny_images).detach().numpy()
    [found] = run(int8.path, {"input": tiny_images.numpy()})
    difference = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    assert int8.difference == pytest.approx(difference, rel=0.4)
    assert int8.agreement == pytest.approx((found.argmax(1) == wanted.argmax(1)).mean(), abs=0.05)
    assert int8.samples == 128

    tensors = map(onnx.numpy_helper.to_array, onnx.load(int8.path).graph.initializer)
    peaks = {x.shape: np.abs(x.astype(int)).max((1, 2, 3)) for x in tensors if x.ndim == 4}
    assert {shape: set(peak) for shape, peak in peaks.items()} == {
        (16, 3, 3, 3): {64},
        (16, 1, 3, 3): {127},
        (32, 16, 1, 1): {64},
    }


def test_activations_that_int8_would_drown_stay_in_float32(exported, tiny_images, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Conv2d(2, 2, 1, groups=2), nn.Conv2d(2, 5, 1))
    with torch.no_grad():  # one channel's range drowns the other's, until the next layer undoes it
        model[0].weight.copy_(torch.tensor([[1e4, 0, 0], [0, 1, 0]]).view(2, 3, 1, 1))
        model[1].weight.copy_(torch.tensor([1e-4, 1]).view(2, 1, 1, 1))
        model[2].weight.copy_(torch.linspace(-1, 1, 10).view(5, 2, 1, 1))
    samples = Samples.of((tiny_images,))
    [file] = export(model, first, (tiny_images[:2],), tmp_path, [], True, samples)
    [found], wanted = run(file.path, {"input": tiny_images.numpy()}), model(tiny_images).detach()
    assert (torch.tensor(found) - wanted).norm() < 0.1 * (wanted - wanted.mean(0)).norm()
    assert (file.spared, exported[2].spared) == (2 / 3, 0)
    tensors = map(onnx.numpy_helper.to_array, onnx.load(file.path).graph.initializer)
    assert [x.shape for x in tensors if x.ndim == 4 and x.dtype == np.int8] == [(5, 2, 1, 1)]


def test_a_model_that_collapses_in_int8_is_refused(tiny_images, tmp_path):
    model, images = nn.Conv2d(3, 2, 1, bias=False), tiny_images.clone()
    images[:, 0] *= 1e4  # the inputs themselves cannot be rounded
    model.weight.data[:, 0] *= 1e-4
    with pytest.raises(amc.AmcError, match="does not survive int8"):
        export(model, first, (images[:2],), tmp_path / "new", ["onnx"], True, Samples.of((images,)))
    assert not list(tmp_path.iterdir())


def test_pruning_adds_no_operators(tiny_net, tiny_images):
    pruned = amc.prune(tiny_net, tiny_images, flops=0.5, agent="uniform", recover=False).model
    before, after = (to_onnx(model, first, (tiny_images[:1],)) for model in (tiny_net, pruned))
    assert len(after) < len(before)
    assert operators(after) == operators(before)


class Norms(nn.Module):
    """Batch norms that can be folded, and ones that cannot."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Conv2d(3, 3, 3, padding=1)
        self.plain = nn.Conv2d(3, 3, 1, bias=False)
        self.computed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3, affine=i != 1) for i in range(6))
        self.scale = torch.tensor(2.0)

    def forward(self, x):
        x = self.norms[0](self.shared(self.norms[5](x))).relu_()
        x = self.norms[1](self.shared(x)) + self.norms[2](self.plain(x))
        skipped = self.plain(x)
        return self.norms[4](self.computed(self.norms[3](skipped) + skipped)) * self.scale


def test_a_static_graph_matches_and_leaves_everything_alone(tiny_images, capfd):
    model = fit_statistics(Norms(), tiny_images).to(memory_format=torch.channels_last).train()
    before, handlers = copy.deepcopy(model.state_dict()), logging.root.handlers[:]
    random = torch.get_rng_state()
    batch = tiny_images[:1], torch.zeros(1, dtype=torch.long)
    graph = to_onnx(model, first, batch)
    assert capfd.readouterr() == ("", "")
    assert model.training and model.shared.weight.requires_grad
    assert not model.shared.weight.is_contiguous()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and logging.root.handlers == handlers

    inputs = feed(onnxruntime.InferenceSession(graph), batch)
    assert list(inputs) == ["input"]
    wanted = model.eval()(batch[0]).detach().numpy()
    np.testing.assert_allclose(run(graph, inputs)[0], wanted, atol=1e-4)


@dataclass
class Outputs:
    left: torch.Tensor
    levels: tuple
    nothing: None = None


class Stereo(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, left, relu):
        a, b = self.conv(left).relu(), self.conv(relu)
        return Outputs(a, (a + b, b.argmax(1)))


def test_several_inputs_and_outputs_in_half_precision(tiny_images, tmp_path, capfd):
    def forward(model, batch):
        batch = {key: value.to("cpu") for key, value in batch.items()}
        return model(batch["left"], batch["relu"])

    model = Stereo().to(torch.bfloat16)
    example = {"label": torch.zeros(2), "left": tiny_images[:2], "relu": tiny_images[2:4]}
    plain, program = export(model, forward, example, tmp_path)
    assert capfd.readouterr() == ("", "")
    assert model.conv.weight.dtype == torch.bfloat16

    left, right = tiny_images[4:8], tiny_images[8:12]
    wanted = model.float().requires_grad_(False)(left, right)
    found = torch.export.load(program.path).module()(left, right)
    torch.testing.assert_close(found, {"left": wanted.left, "levels": wanted.levels})
    session = onnxruntime.InferenceSession(plain.path)
    assert [(x.name, x.shape[0]) for x in session.get_inputs() + session.get_outputs()] == [
        (name, "batch") for name in ("left", "relu", "left_", "levels_0", "levels_1")
    ]
    found = session.run(None, {"left": left.numpy(), "relu": right.numpy()})
    torch.testing.assert_close(list(map(torch.tensor, found)), [wanted.left, *wanted.levels])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda model, x: model(x) if x.sum() > 0 else x, "cannot export the model"),
        (lambda model, x: model(x).view(2, 4, 8, 8), "at any batch size"),
        (lambda model, x: model(x) + torch.compiler.is_exporting(), "differ from the model's"),
        (lambda model, x: None, "returns no tensor"),
    ],
)
def test_what_cannot_be_exported_faithfully_is_not_written(forward, message, tiny_images, tmp_path):
    with pytest.raises(amc.AmcError, match=message) as refusal:
        export(nn.Conv2d(3, 4, 1), forward, tiny_images[:2], tmp_path, ["pt2"])
    assert "\n" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_a_default_folder_holds_no_export_of_another_model(kind, tmp_path):
    model, other, example = nn.Linear(3, 2), nn.Linear(3, 2), (torch.randn(2, 3),)
    packed, folder = tmp_path / "mine.amcz", tmp_path / "mine"
    packed.touch()
    assert default_folder(packed, model) == folder
    export(model, first, example, folder, [kind])
    assert default_folder(packed, copy.deepcopy(model)) == folder
    assert default_folder(packed, other) == tmp_path / "mine-export"

    (folder / "manifest.json").touch()
    assert default_folder(packed, model) == tmp_path / "mine-export"
    assert default_folder(folder, model) == folder
    with pytest.raises(amc.AmcError, match=f"model.{kind} is the export of another model"):
        default_folder(folder, other)


def test_an_export_that_names_no_weights_belongs_to_its_run(exported, tmp_path):
    graph = onnx.load(exported[0].path)
    onnx.helper.set_model_props(graph, {"amc.preprocessing": "null"})
    for name in ("mine", "mine-export"):
        (tmp_path / name).mkdir()
        onnx.save(graph, tmp_path / name / "model.onnx")
    (tmp_path / "mine.amcz").touch()
    assert default_folder(tmp_path / "mine.amcz", nn.Linear(3, 2)) == tmp_path / "mine-export-2"
    (tmp_path / "mine/manifest.json").touch()
    assert default_folder(tmp_path / "mine", nn.Linear(3, 2)) == tmp_path / "mine"


def test_only_an_earlier_export_is_replaced(exported, tiny_images, tmp_path):
    for each in exported:
        (tmp_path / each.path.name).write_bytes(each.path.read_bytes())
    model, example = nn.Conv2d(3, 4, 1), (tiny_images[:2],)
    again = export(model, first, example, tmp_path, int8=True, samples=Samples.of((tiny_images,)))
    assert all(
        new.path.stat().st_size < old.bytes for new, old in zip(again, exported, strict=True)
    )

    foreign = onnx.load(exported[0].path)
    del foreign.metadata_props[:]
    for name, content in [
        ("model.onnx", foreign.SerializeToString()),
        ("model.onnx", b"notes"),
        ("model.pt2", b"notes"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(amc.AmcError, match=f"{name} is not an earlier export"):
            export(model, first, example, tmp_path, [name.removeprefix("model.")])
        assert (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formats": ["tflite"]}, "unknown format 'tflite'"),
        ({"formats": []}, "nothing to export"),
        ({"int8": True}, "give --data"),
        ({"int8": True, "samples": Samples.of(torch.zeros(3, 3, 8, 8))}, "16 or more"),
        ({"folder": Path(__file__) / "inside"}, "cannot export to"),
    ],
)
def test_bad_requests_fail_before_any_work(options, message, tmp_path, monkeypatch):
    monkeypatch.delattr(exporter, "portable")
    with pytest.raises(amc.AmcError, match=message):
        export(nn.Identity(), first, None, **{"folder": tmp_path, **options})


def test_an_int8_export_times_its_onnx_files_as_the_run_would(tiny_net, tiny_images, tmp_path):
    options = {"agent": "uniform", "recover": False, "batch": 3}
    saved = amc.prune(tiny_net, tiny_images, **options).save(tmp_path / "run")
    plain, program, int8 = amc.export(saved, tiny_images, model=tiny_net, int8=True)
    assert plain.runtime == int8.runtime == "ONNX Runtime, 1 thread, batch 3"
    assert min(plain.seconds, int8.seconds) > 0
    assert program.seconds is None
