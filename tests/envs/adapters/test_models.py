"""Models as people have them, and the limits on their size."""

import copy
import math

import pytest
import torch
from PIL import Image
from support.networks import classifier
from torch import nn
from torchvision import models

import amc
from amc.envs.adapters import rebuild, resolve
from amc.errors import AmcError
from amc.graph import bounds, tracing


def prune(model, data, **options):
    options = {"agent": "sensitivity", "recover": False, "device": "cpu"} | options
    return amc.prune(model, data, **options)


@pytest.fixture
def net(tiny_net):
    torch.manual_seed(0)
    return copy.deepcopy(tiny_net)


@pytest.fixture
def images(tiny_images):
    return tiny_images[:64]


def test_dead_channels_go_first_and_for_nothing(net, images):
    with torch.no_grad():
        net[0][0].weight[::2] = net[0][1].running_var[::2] = net[0][1].running_mean[::2] = 0
        net[0][1].bias[::2] = 0
        net[1][1].bias[8:] = -1e3
    result = prune(net, images, flops=0.6)
    assert set(result.kept["0.0"]) >= set(range(1, 16, 2))
    assert set(result.kept["1.0"]) >= set(range(8))
    torch.testing.assert_close(result.model(images), net(images), atol=0.05, rtol=0)


def test_a_frozen_half_precision_model_without_batch_norm(images, tmp_path):
    torch.manual_seed(0)
    body = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    model = classifier(*body, features=16).half().requires_grad_(False)
    result = prune(model, images.half(), recover=True)
    figures = result.summary.models
    assert figures["recovered"].divergence < figures["pruned"].divergence
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float16, False)}
    loaded = amc.load(result.save(tmp_path / "run"), model=model)
    assert torch.equal(loaded(images), result.model(images))
    assert not any(p.requires_grad for p in loaded.parameters())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("1.0.weight", math.nan, "1.0.weight holds NaN"),
        ("5.bias", -math.inf, "5.bias holds infinity"),
        ("2.1.running_var", math.inf, "2.1.running_var holds infinity"),
        ("1.1.running_var", -1, "comes out of the model's 1.1 on"),
    ],
)
def test_a_value_that_is_not_finite_is_located(name, value, message, net, images):
    net.state_dict()[name][0] = value
    with pytest.raises(amc.AmcError, match=message):
        prune(net, images)


@pytest.mark.parametrize("make", [lambda: nn.LazyLinear(2), lambda: nn.Linear(8, 2, device="meta")])
def test_a_model_without_values(make, images):
    with pytest.raises(amc.AmcError, match="weight has no values"):
        prune(make(), images)


def test_a_script_that_exits_when_imported(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nsys.exit('give --epochs')")
    with pytest.raises(amc.AmcError, match=r"train\.py:2: SystemExit: give --epochs"):
        amc.prune(f"{tmp_path}/train.py:Net")


def test_the_callers_settings_make_no_difference_and_stay(net, images):
    def settings():
        deterministic = torch.are_deterministic_algorithms_enabled()
        autocast = torch.is_autocast_enabled("cpu")
        return torch.get_default_dtype(), torch.get_num_threads(), deterministic, autocast

    expected = prune(net, images, agent="ddpg", episodes=2).model.state_dict()
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast("cpu"):
            before = settings()
            found = prune(net, images, agent="ddpg", episodes=2).model.state_dict()
            assert settings() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_an_input_size_past_the_limit(net):
    with pytest.raises(amc.AmcError, match="3×100000×100000 is over the limit"):
        prune(net, None, input_size=100_000)


def test_a_model_that_would_run_without_end(images):
    class Endless(nn.Linear):
        def forward(self, x):
            while True:
                x = x + 1

    with pytest.raises(amc.AmcError, match="more than 5,000 operators"):
        prune(Endless(2, 2), images)


def test_activations_that_cannot_fit_in_memory(net, images, monkeypatch):
    outputs = 2 * 16 * 8 * 8 + 32 * 4 * 4 + 10
    monkeypatch.setattr(bounds, "memory_of", lambda _: outputs * bounds.BYTES_PER_OUTPUT - 1)
    with pytest.raises(amc.AmcError, match="of memory"):
        prune(net, images)


def test_a_layer_past_the_limit_can_be_left_alone(net, images, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_CHANNELS", 16)
    with pytest.raises(amc.AmcError, match=r"2\.0 has 32 channels, over the limit of 16"):
        prune(net, images)
    graph = tracing.trace(net, lambda model, x: model(x), images[:2], leave_alone=["2"])
    assert [group.channels for group in graph.groups] == [16, 16]


def test_every_torchvision_weights_enum_gives_a_classifier_or_says_why():
    refused = {}
    for name in models.list_models(models) + models.list_models(models.segmentation):
        for weights in models.get_model_weights(name):
            try:
                adapter = resolve(f"torchvision:{name}.{weights.name}")
            except AmcError as error:
                refused[str(weights)] = str(error)
            else:
                assert adapter.num_classes == len(weights.meta["categories"])
                saved = adapter.preprocessing
                assert rebuild(adapter.source, saved, False).preprocessing == saved
    assert list(refused) == ["VGG16_Weights.IMAGENET1K_FEATURES"]
    assert "no trained classifier" in refused["VGG16_Weights.IMAGENET1K_FEATURES"]


def test_a_segmenter_sees_the_whole_image_unless_its_run_cropped(tmp_path):
    image = Image.effect_mandelbrot((90, 30), (-2, -1, 1, 1), 50).convert("RGB")
    image.save(tmp_path / "wide.png")
    adapter = resolve("torchvision:lraspp_mobilenet_v3_large")
    preset = models.get_model_weights("lraspp_mobilenet_v3_large").DEFAULT.transforms()
    square = image.resize((520, 520), Image.Resampling.BILINEAR)
    assert torch.equal(adapter.samples(tmp_path).batch()[0], preset(square))
    cropped = rebuild(adapter.source, adapter.preprocessing | {"crop_mode": "center"}, False)
    assert torch.equal(cropped.samples(tmp_path).batch()[0], preset(image)[..., 520:1040])
    with pytest.raises(AmcError, match="not valid"):
        rebuild(adapter.source, adapter.preprocessing | {"crop_pct": 1e-9}, False)
