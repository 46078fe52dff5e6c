"""Timing and the latency model, on simulated devices: nothing here depends on a real clock."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.networks import NETWORKS, classifier, conv_bn
from support.oracle import simulate
from torch import nn

from amc.cost.latency import (
    Runtime,
    fit,
    probe_timings,
    profiling,
    time_probes,
    time_together,
    traffic_cost,
)
from amc.cost.latency.probes import aligned, build
from amc.envs.adapters import resolve
from amc.errors import AmcError
from amc.graph import trace
from amc.model.traced import TracedModel
from amc.workflows.inspect import inspect


def forward(model, batch):
    return model(batch)


def images(size=16):
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def device(monkeypatch):
    class Device:
        block, timed = 1, 0

        def time(self, runtime, forward, models, progress):
            self.timed += 1
            return {name: simulate(*pair, self.block) for name, pair in models.items()}

    device = Device()
    monkeypatch.setattr(profiling, "time_together", device.time)
    return device


@pytest.fixture(scope="module")
def net():
    steps = (16, 16, 1), (16, 96, 2), (96, 128, 2), (128, 256, 1)
    body = [
        nn.Sequential(conv_bn(a, a, 3, stride, groups=a), conv_bn(a, b)) for a, b, stride in steps
    ]
    model = classifier(conv_bn(3, 16, 3), *body, features=256).eval()
    return model, trace(model, forward, images())


def fitted(net, runtime=None, example=None):
    (model, graph), runtime = net, runtime or Runtime()
    example = images() if example is None else example
    original = TracedModel(model, graph, torch.device("cpu"), example)
    return fit(graph, runtime.batch, probe_timings(runtime, original, forward))[0]


@pytest.mark.parametrize("size", [16, 24])
def test_unseen_widths_are_predicted_at_any_input_size(net, device, size):
    model, graph = net
    cost = fitted(net).cost(graph if size == 16 else trace(model, forward, images(size)))
    rng = np.random.default_rng(0)
    policies = [[rng.choice(group.widths) for group in graph.groups] for _ in range(8)]
    truth = [simulate(build(graph, model, widths), images(size)) for widths in policies]
    assert cost(policies) / 1e9 == pytest.approx(truth, rel=0.04)


@pytest.mark.parametrize(
    ("block", "widths"),
    [(1, tuple(range(2, 17, 2))), (4, (4, 8, 12, 16)), (8, (8, 16)), (16, (16,))],
)
def test_alignment_is_found_from_the_timings(net, device, block, widths):
    device.block = block
    latency = fitted(net)
    assert (latency.step, latency.widths(net[1].groups[1])) == (block, widths)


def test_each_part_of_a_grouped_convolution_is_aligned():
    body = conv_bn(3, 64), conv_bn(64, 16, groups=4)
    wide, narrow = trace(classifier(*body, features=16), forward, images()).groups
    assert aligned(wide, 8) == (32, 64)
    assert aligned(narrow, 8) == (8, 16)  # no part fills a block


@pytest.mark.parametrize("name", ["shufflenet_v1", "c2f_net", "perceptron"])
def test_every_wider_width_costs_more_even_if_all_timings_are_equal(name, monkeypatch):
    monkeypatch.setattr(profiling, "time_together", lambda *a: dict.fromkeys(a[2], 1e-5))
    if name == "perceptron":
        model, x = nn.Sequential(nn.Linear(2, 12), nn.ReLU(), nn.Linear(12, 2)), torch.ones(2, 2)
    else:
        model, x = NETWORKS[name](), images()
    graph = trace(model, forward, x)
    cost = fitted((model, graph), example=x).cost(graph)
    assert cost([group.widths[-1] for group in graph.groups]) == pytest.approx(1e4, rel=0.03)
    for i, group in enumerate(graph.groups):
        policies = np.tile([g.widths[0] for g in graph.groups], (len(group.widths), 1))
        policies[:, i] = group.widths
        assert (np.diff(cost(policies)) > 0).all()


def test_traffic_is_what_the_layers_read_and_write():
    model = nn.Sequential(conv_bn(3, 16, 3, 2), nn.Conv2d(16, 5, 1, bias=False))
    cost = traffic_cost(trace(model, forward, images()))
    for n in (4, 16):
        assert cost([n]) == (3 * 256 + 27 * n + 64 * n) + (64 * n + 5 * n + 64 * 5)


def test_timings_are_cached_by_architecture_input_and_runtime(net, device):
    model, first = net[0], fitted(net)
    retrained = copy.deepcopy(model).to(memory_format=torch.channels_last)
    nn.init.zeros_(retrained[-1].weight)
    assert fitted((retrained, trace(retrained, forward, images()))) == first
    assert device.timed == 1
    for change in ({"name": "torch"}, {"threads": 2}, {"batch": 2}):
        fitted(net, replace(Runtime(), **change))
    fitted((model, trace(model, forward, images(8))))
    assert device.timed == 5


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"original": 1.0}', "-0.0", "9.0"])
def test_a_damaged_cache_is_replaced(net, device, cache, damage):
    first = fitted(net)
    (file,) = (path for path in cache.rglob("*") if path.is_file())
    good = file.read_bytes()
    file.write_bytes(
        good.replace(b" 0.0", damage.encode(), 1) if isinstance(damage, str) else damage
    )
    assert fitted(net) == first
    assert (device.timed, file.read_bytes()) == (2, good)


def test_an_unwritable_cache_is_done_without(net, device, cache):
    cache.write_text("not a folder")
    assert fitted(net) == fitted(net)
    assert cache.read_text() == "not a folder"


def test_drift_interruptions_and_cold_caches_change_no_ratio(monkeypatch):
    rng, now, last = np.random.default_rng(0), [0.0], [None]

    def call(seconds):
        cold, last[0] = 0.004 * (last[0] != seconds), seconds
        now[0] += seconds * (1 + now[0]) + cold + 0.02 * (rng.random() < 0.2)

    monkeypatch.setattr(time_probes, "perf_counter", lambda: now[0])
    found = time_probes.interleave({"a": lambda: call(0.005), "b": lambda: call(0.003)})
    assert found["b"] / found["a"] == pytest.approx(0.6, rel=0.03)
    assert now[0] < 2


def test_a_slow_model_is_run_only_a_few_times(monkeypatch):
    calls = []
    monkeypatch.setattr(time_probes, "perf_counter", lambda: 2.0 * len(calls))
    assert time_probes.interleave({"a": lambda: calls.append(1)}) == {"a": pytest.approx(2)}
    assert len(calls) == 6


@pytest.mark.parametrize("name", ["onnx", "torch"])
def test_runtimes_get_their_options_and_leave_no_trace(name, monkeypatch, capfd):
    monkeypatch.setattr(time_probes, "perf_counter", itertools.count().__next__)
    model, seen = classifier(conv_bn(3, 4), features=4).train(), []

    def labelled(model, batch):
        seen.append((len(batch[0]), model.training, torch.get_num_threads()))
        return model(batch[0]) + torch.rand(1)

    before = copy.deepcopy(model.state_dict())
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    runtime = Runtime(name, threads=threads + 1, batch=3)
    found = time_together(runtime, labelled, {"a": (model, (images(4), torch.arange(2)))})
    assert found == {"a": pytest.approx(1)}
    assert set(seen) == {(3, False, threads + (name == "torch"))}
    assert torch.get_num_threads() == threads and torch.get_rng_state().equal(state)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)
    assert capfd.readouterr() == ("", "")


def test_a_model_that_pools_to_an_uneven_size_is_timed_in_silence(capfd):
    model = nn.AdaptiveAvgPool2d(3)
    assert time_together(Runtime(), lambda m, x: m(x), {"a": (model, torch.ones(2, 1, 4, 4))})["a"]
    assert capfd.readouterr() == ("", "")


def test_runtimes_describe_and_check_themselves():
    assert str(Runtime()) == "ONNX Runtime, 1 thread, batch 1"
    assert str(Runtime("torch", 4, 8)) == "PyTorch, 4 threads, batch 8"
    assert str(Runtime("torch", device="cuda")) == "PyTorch on cuda, batch 1"
    for option, value in (("name", "tflite"), ("threads", 0), ("batch", 1.5)):
        with pytest.raises(AmcError, match=str(value)):
            Runtime(**{option: value})
    with pytest.raises(AmcError, match=r"cannot time the model \(PyTorch, 1 thread, batch 1\)"):
        time_together(Runtime("torch"), lambda _, x: x[1], {"a": (nn.Identity(), images())})


def test_inspection_sets_latency_and_traffic_beside_flops(net, device):
    model, graph = net
    device.block = 8
    found = inspect(resolve(model), images())
    full, least = simulate(model, images(), 8), build(graph, model, (8,) * 5)
    assert found.latency.seconds == pytest.approx(full, rel=0.001)
    assert found.latency.floor == pytest.approx(simulate(least, images(), 8) / full, abs=0.02)
    smallest = build(graph, model, [group.widths[0] for group in graph.groups])
    params = sum(p.numel() for p in smallest.parameters()) / found.params
    assert found.params_floor == pytest.approx(params + 0.0005, abs=0.0006)
    before_head = simulate(nn.Sequential(*model[:4], model[4][0]), images(), 8)
    head = full - before_head - 5 * 2e-6  # no width changes the fixed cost of its five operators
    assert found.groups[-1].latency_share == pytest.approx(head / full, abs=0.02)
    stem = 4 * 16 * 256 + 16 * (27 + 9 + 16)  # written and read twice; three layers' weights
    traffic = traffic_cost(graph)([group.widths[-1] for group in graph.groups])
    assert found.groups[0].traffic_share == pytest.approx(stem / traffic)


def test_a_model_with_nothing_to_prune_is_inspected(monkeypatch):
    monkeypatch.setattr(profiling, "time_together", lambda *_: {"original": 0.002})
    found = inspect(resolve(nn.Flatten()), images())
    assert found.latency.seconds == pytest.approx(0.002)
    assert (found.groups, found.floor, found.params_floor, found.latency.floor) == ([], 1, 1, 1)


def test_a_model_that_onnx_cannot_express_is_still_inspected(tmp_path):
    class Spectral(nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x)

    adapter = resolve(nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 1), Spectral()))
    found = inspect(adapter, images())
    assert found.latency is None and "ONNX" in found.untimed
    assert [(group.share, group.latency_share) for group in found.groups] == [(1, None)]
    with pytest.raises(AmcError, match=r"probes\.json"):
        inspect(adapter, images(), timings=tmp_path)
