"""Runs on a CUDA GPU. Where there is one, the other tests' default device is that GPU too."""

import copy
import subprocess
import sys

import pytest
import torch
from support.networks import conv_bn
from support.topologies import PRUNED_THROUGH, Net, conv

import amc

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_the_result_is_on_the_callers_device(home, device, tiny_net, tiny_images, tmp_path):
    def build(home):
        model = Net(lambda m, x: m.net(x * m.gain), net=copy.deepcopy(tiny_net)).to(home)
        model.gain = torch.ones(3, 1, 1, device=home)  # not a buffer, so `to` leaves it
        return model.eval()

    model, images = build(home), tiny_images[:64].to(home)
    result = amc.prune(model, images, device=device, episodes=4)
    assert {x.device.type for x in result.model.state_dict().values()} == {home}
    assert (result.model(images).argmax(1) == model(images).argmax(1)).float().mean() > 0.7
    loaded = amc.load(result.save(tmp_path / "run"), model=model)
    expected = result.model(images).cpu()
    torch.testing.assert_close(loaded(images.cpu()), expected, atol=0.05, rtol=0.05)


# The grid_sample network takes only batches of two.
@pytest.mark.parametrize("name", [name for name in PRUNED_THROUGH if name != "grid_sample"])
def test_a_topology_is_pruned_as_on_the_cpu(name, tiny_images):
    torch.manual_seed(0)
    model, images = PRUNED_THROUGH[name]().eval(), tiny_images[:64, :, :4, :4]
    options = {"agent": "sensitivity", "flops": 0.8, "recover": False}
    on_cpu, on_gpu = (
        amc.prune(model, images, device=device, **options).summary.models["pruned"].divergence
        for device in ("cpu", "cuda")
    )
    assert on_gpu <= 2 * on_cpu + 1e-3


@pytest.mark.parametrize("synthetic", [False, True])
def test_a_seed_repeats(synthetic, tiny_net):
    data = None if synthetic else torch.randn(64, 3, 32, 32)
    first, second = (
        amc.prune(tiny_net, data, input_size=32, episodes=4).model.state_dict() for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_callers_seed_survives_a_run_that_starts_cuda():
    code = """
import amc, torch
from torch import nn
torch.manual_seed(123)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
amc.prune(model, torch.randn(64, 4), episodes=2, recover=False)
assert torch.cuda.initial_seed() == 123
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_model_that_works_only_on_the_cpu_is_refused_at_once(tiny_images):
    model = Net(lambda m, x: m.z(m.a(x + torch.zeros(3, 1, 1))), a=conv_bn(3, 16), z=conv(16, 2))
    with pytest.raises(amc.AmcError, match=r"on cuda \(--device chooses\) failed at .*test_cuda"):
        amc.prune(model, tiny_images)
