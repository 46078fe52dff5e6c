"""The adapter's defaults, and the ways to name a model."""

import json
import sys

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.distributions import Categorical, kl_divergence

from amc.envs.adapters import Adapter, rebuild, resolve
from amc.errors import AmcError


class Shared(Adapter):
    def __init__(self):
        self.model = nn.Linear(4, 3)

    def build(self):
        return self.model


class Pair(nn.Module):
    def forward(self, left, right=0):
        return left - right


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "batch",
    [
        torch.tensor(2),
        (torch.tensor(2), torch.tensor(9)),
        {"image": torch.tensor(2), "label": 9},
        {"right": torch.tensor(1), "left": torch.tensor(3), "labels": 9},
    ],
)
def test_default_forward(batch):
    assert Shared().forward(Pair(), batch) == 2


def test_logits_diverge_by_kl_from_the_reference():
    outputs, reference = torch.randn(2, 5, 7)
    expected = kl_divergence(Categorical(logits=reference), Categorical(logits=outputs))
    torch.testing.assert_close(Shared().divergence(outputs, reference), expected)


def test_other_outputs_diverge_by_relative_error_whatever_their_scale():
    maps = torch.tensor([[[1.0, -1.0]], [[-1.0, 1.0]]])  # variance 1
    shift = torch.tensor([0.0, 2.0], requires_grad=True)
    moved = maps + shift.view(2, 1, 1)
    extras = [torch.arange(2), torch.ones(7, 4)]  # not float; not one row a sample
    divergence = Shared().divergence(
        {"a": moved, "b": [100 * moved, *extras]}, {"a": maps, "b": [100 * maps, *extras]}
    )
    torch.testing.assert_close(divergence, torch.tensor([0.0, 4.0]))
    torch.testing.assert_close(torch.autograd.grad(divergence.sum(), shift)[0], 2 * shift)
    assert Shared().divergence(torch.tensor([[3.0]]), torch.tensor([[2.0]])) == 0.25


def test_default_score_is_top1_or_nothing():
    logits, score = torch.eye(3), Shared().score
    first, second = (None, torch.tensor([0, 1, 0])), {"label": torch.tensor([0])}
    assert score([(logits, first), (logits[:1], second)]) == 0.75
    assert score([(logits, logits)]) is None
    assert score([(logits, (None, torch.tensor([1, 2, 3])))]) is None
    assert score([(logits[..., None], first)]) is None


def test_example():
    assert resolve(Pair(), input_size=(1, 5, 6)).example(None).shape == (2, 1, 5, 6)
    adapter = resolve(Pair())
    assert adapter.samples(None) is None
    assert adapter.example(adapter.samples(torch.ones(1, 4))).shape == (2, 4)
    with pytest.raises(AmcError, match="--input-size or --data"):
        adapter.example(None)


def test_the_users_adapter_and_module_are_untouched(tmp_path):
    mine, other = Shared(), nn.Linear(4, 3)
    before = mine.model.weight.clone()
    torch.save(other.state_dict(), tmp_path / "w.pt")
    state = torch.get_rng_state()
    adapter = resolve(mine, tmp_path / "w.pt", input_size=8)
    assert torch.equal(adapter.build().weight, other.weight)
    assert torch.equal(mine.model.weight, before) and list(vars(mine)) == ["model"]
    assert torch.equal(torch.get_rng_state(), state)
    assert resolve(adapter) is adapter and adapter.name == "Shared"


def test_a_half_precision_model_is_copied_as_float32():
    model = nn.Linear(2, 2).half()
    assert resolve(model).build().weight.dtype == torch.float32
    assert model.weight.dtype == torch.float16


def test_wrappers_are_removed_at_any_depth():
    inner = nn.Sequential(nn.DataParallel(nn.Linear(2, 2)), nn.ReLU())
    adapter = resolve(torch.compile(nn.DataParallel(inner), backend="eager"))
    assert list(adapter.build().state_dict()) == ["0.weight", "0.bias"]
    assert adapter.name == "Sequential" and isinstance(inner[0], nn.DataParallel)


@pytest.mark.parametrize("name", ["Net", "make", "instance", "Mine", "adapter"])
def test_a_file_may_import_its_siblings(name, tmp_path):
    for package in ("envs", "agents"):
        (tmp_path / package).mkdir()
    (tmp_path / f"sizes_{name}.py").write_text("WIDTH = 5")
    (tmp_path / "net.py").write_text(
        "import amc, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        f"        from sizes_{name} import WIDTH\n"
        "        super().__init__(2, WIDTH)\n"
        "def make(): return Net()\n"
        "class Mine(amc.Adapter):\n"
        "    def build(self): return Net()\n"
        "instance, adapter = Net(), Mine()\n"
    )
    spec = f"{tmp_path}/net.py:{name}"
    weight = resolve(spec).build().weight
    torch.manual_seed(1)
    assert weight.shape == (5, 2) and torch.equal(weight, resolve(spec).build().weight)
    assert resolve(spec).source == {"model": spec}


def test_a_file_in_a_package_may_use_relative_imports(tmp_path):
    (package := tmp_path / "users_package").mkdir()
    (package / "__init__.py").touch()
    (package / "layers.py").write_text("from torch.nn import ReLU as Act")
    (package / "net.py").write_text("from .layers import Act")
    assert isinstance(resolve(f"{package}/net.py:Act").build(), nn.ReLU)


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ("", "", "say what to use"),
        ("def make(): ...", ":maek", "did you mean make"),
        ("def make(): return 3", ":make", "not int"),
        ("def make(width): ...", ":make", "width"),
        ("\nimport not_installed", ":make", r"net\.py:2: ModuleNotFoundError"),
        ("def make(:", ":make", "SyntaxError.*line 1"),
        ("import amc\nclass Mine(amc.Adapter): ...", ":Mine", "build"),
        ("import amc\nclass Mine(amc.Adapter):\n def build(self): 1 / 0", ":Mine", r"net\.py:3"),
    ],
)
def test_mistakes_in_a_file(text, suffix, message, tmp_path):
    (tmp_path / "net.py").write_text(text)
    with pytest.raises(AmcError, match=message):
        resolve(f"{tmp_path}/net.py{suffix}").build()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mobilnetv2", {}, "did you mean mobilenetv2"),
        ("resnet50", {}, "timm:resnet50 or torchvision:resnet50"),
        ("timm:resnet18.a1_in1", {}, "did you mean timm:resnet18.a1_in1k"),
        ("torchvision:mobilenetv2", {}, "did you mean torchvision:mobilenet_v2"),
        ("torchvision:ssd300_vgg16", {}, "use an adapter"),
        ("zzzz", {}, "timm:NAME"),
        ("absent.py:Net", {}, "no such file"),
        ("lenet5", {}, "give --weights"),
        ("resnet18", {"input_size": 0}, "above 0"),
        ("resnet18", {"mean": (0.5, 0.5)}, "each of 3"),
        ("resnet18", {"mean": (124, 116, 104)}, "by 255"),
        ("resnet18", {"std": 0}, "above 0"),
        ("torchvision:resnet18", {"input_size": (1, 32, 32), "mean": 0, "std": 1}, "3 channels"),
    ],
)
def test_bad_names_and_options(name, options, message):
    with pytest.raises(AmcError, match=message):
        resolve(name, **options)


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "torchvision:resnet18.IMAGENET1K_V1"])
def test_a_failed_download_names_the_model(name, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("unreachable\nand a second line")

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setattr(torchvision.models, "get_model", offline)
    with pytest.raises(AmcError, match=rf"weights of {name}.*\(unreachable\)$"):
        resolve(name).build()


@pytest.mark.parametrize(
    ("name", "parameters"), [("resnet20", 269_722), ("resnet56", 853_018), ("lenet5", 431_080)]
)
def test_builtins_have_their_published_sizes(name, parameters):
    adapter = rebuild({"model": name}, None, pretrained=False)
    model = adapter.build()
    assert sum(p.numel() for p in model.parameters()) == parameters
    assert model(adapter.example(None)).shape == (2, 10)


def test_rebuild_restores_the_preprocessing():
    adapter = resolve("mobilenetv2", input_size=160, mean=0.5)
    source, preprocessing = json.loads(json.dumps([adapter.source, adapter.preprocessing]))
    assert preprocessing["input_size"] == [3, 160, 160] and preprocessing["mean"] == [0.5] * 3
    assert rebuild(source, preprocessing, pretrained=False).preprocessing == preprocessing


@pytest.mark.parametrize(
    "name", ["{}/net.py:make", "timm:local-dir:{}", "timm:resnet18.{}", "python:Net", "{}"]
)
def test_rebuild_follows_no_path(name, tmp_path):
    (tmp_path / "net.py").write_text("raise SystemExit")
    with pytest.raises(AmcError, match=r"--model|unknown model"):
        rebuild({"model": name.format(tmp_path)}, None, pretrained=False)
