"""What a forward leaves on a model is neither saved nor in the way, whatever form it takes."""

import copy
from collections import defaultdict, namedtuple

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import amc
from amc.envs.adapters import resolve
from amc.graph.copying import clone
from amc.graph.transient import find_transient, transient

Pair = namedtuple("Pair", "first second")


class Base(nn.Module):
    """Subclasses keep something in `see`. `shift` is a constant that no state dict holds."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(3, 19, 1), nn.Conv2d(19, 21, 1), nn.Conv2d(21, 4, 1)
        self.shift = torch.rand(4, 1, 1)
        self.start()

    def start(self):
        pass

    def forward(self, x):
        self.shift = self.shift.to(x.device).clone()
        hidden = self.b(self.a(x).relu()).relu()
        return self.c(self.see(hidden)) + self.shift


def ramp(x):
    return torch.linspace(0, 1, x.shape[2] * x.shape[3]).view(x.shape[2:])


class KeyedByShape(Base):
    shape = None

    def see(self, x):
        if self.shape != x.shape:
            self.shape, self.grid = x.shape, ramp(x)
        return x + self.grid


class DictCache(Base):
    def start(self):
        self.grids = {}

    def see(self, x):
        if x.shape[2:] not in self.grids:
            self.grids[x.shape[2:]] = ramp(x)
        return x + self.grids[x.shape[2:]]


class LazyBuffer(Base):
    def see(self, x):
        if not hasattr(self, "grid") or self.grid.shape != x.shape[2:]:
            self.register_buffer("grid", ramp(x))
        return x + self.grid


class OverwrittenBuffer(Base):
    def start(self):
        self.register_buffer("grid", torch.zeros(1))
        self.height = self.width = 0

    def see(self, x):
        if (self.height, self.width) != x.shape[2:]:
            self.height, self.width, self.grid = *x.shape[2:], ramp(x)
        return x + self.grid


class Memory:
    def __init__(self):
        self.scale, self.seen = torch.tensor(2.0), []

    def __call__(self, module, inputs, output):
        self.seen.append(output)


class Remembers(Base):
    def start(self):
        self.last, self.log, self.slots, self.calls = None, [], [None, None], 0
        self.by_name, self.memory = defaultdict(list), Memory()

    def see(self, x):
        self.last, self.slots[1], self.pair = x, x.detach(), Pair(x, {"again": x})
        self.calls += 1
        for each in (self.log, self.by_name["hidden"], self.memory.seen):
            each.append(x)
        if self.training:
            self.penalty = x.abs().mean((2, 3))
        return self.last * self.memory.scale


class InBuffers(Base):
    def start(self):
        self.register_buffer("last", torch.zeros(1))
        self.register_buffer("total", torch.zeros(21))
        self.register_buffer("calls", torch.tensor(0))

    def see(self, x):
        self.last = x.detach()
        self.total += x.detach().sum((0, 2, 3))
        self.calls += 1
        return x


class Hooked(Base):
    def start(self):
        self.taps = {}
        self.a.register_forward_hook(lambda module, _, y: setattr(module, "output", y))
        self.a.register_forward_hook(Memory())
        self.b.register_forward_hook(lambda _, __, y: self.taps.update(b=y))

    def see(self, x):
        return x + self.taps["b"]


KINDS = [KeyedByShape, DictCache, LazyBuffer, OverwrittenBuffer, Remembers, InBuffers, Hooked]


def images(count=64, height=6, width=5):
    return torch.randn(count, 3, height, width, generator=torch.Generator().manual_seed(count))


def made(kind, seed=0, called_on=None, mode=torch.enable_grad):
    torch.manual_seed(seed)
    model = kind().eval()
    if called_on is not None:
        with mode():
            model(called_on)
    return model


def held_values(model):
    """How many numbers other than zero the model holds, apart from its parameters."""
    copied = {}
    copy.deepcopy(clone(model), copied)
    tensors = [x for x in copied.values() if type(x) is torch.Tensor]
    return sum(int(x.count_nonzero()) for x in tensors)


def call(model, batch):
    return model(batch)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("count", [None, 2, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_state_is_reset_and_does_not_come_back(kind, count, mode):
    adapter = resolve(made(kind, called_on=count and images(count), mode=mode))
    model, cold = adapter.build(), made(kind)
    constants = held_values(cold)
    find_transient(model, adapter.forward, images(2))
    for batch in (images(7), images(2), images(3, 5, 6)):
        assert torch.equal(adapter.forward(model, batch), cold(batch))
    assert held_values(model) == constants


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_holds_no_state_and_loads_at_any_size(kind, tmp_path):
    model = made(kind, called_on=images(7))
    before = held_values(model)
    result = amc.prune(model, images(), flops=0.5, episodes=2, recover=False)
    assert held_values(model) == before
    assert held_values(result.model) == held_values(made(kind))
    assert result.model.b.out_channels < 21

    result.model(images(5))
    run = result.save(tmp_path / "run")
    stored = {name for name, x in load_file(run / "model.safetensors").items() if x.any()}
    assert stored == {"shift", *dict(model.named_parameters())}
    for instance in (made(kind, 1), made(kind, 1, images(3, 5, 6))):
        loaded = amc.load(run, model=instance)
        for batch in (images(3, 5, 6), images(7), images(1, 9, 4)):
            assert torch.equal(loaded(batch), result.model(batch))


@pytest.mark.parametrize("kind", [KeyedByShape, InBuffers])
def test_every_verb_takes_a_model_that_was_called_in_between(kind, tmp_path):
    model, batch = made(kind, called_on=images(2)), images(7)
    result = amc.prune(model, images(), flops=0.5, episodes=2, out=tmp_path / "run")
    model(batch)
    (file,) = amc.export(tmp_path / "run", images(), model=model, formats="pt2")
    program = torch.export.load(file.path)
    torch.testing.assert_close(program.module()(batch), result.model(batch))
    assert not any(x.any() for x in program.buffers())

    tuned = amc.finetune(tmp_path / "run", images(), model=model, epochs=1)
    packed = amc.compress(tmp_path / "run", images(), model=model, epochs=0)
    for each, name in ((tuned, "tuned"), (packed, "packed.amcz")):
        assert held_values(each.model) == held_values(made(kind))
        loaded = amc.load(each.save(tmp_path / name), model=made(kind, 1))
        assert torch.equal(loaded(batch), each.model(batch))


def test_statistics_that_training_learns_are_not_transient():
    class Centred(Base):
        def start(self):
            self.norm, self.centre = nn.BatchNorm2d(21), torch.rand(())
            self.gain = self.a.weight.sum()  # a constant with autograd history

        def see(self, x):
            if self.training:
                self.centre = 0.9 * self.centre + 0.1 * x.mean().detach()
            return self.norm(x) * self.gain - self.centre

    model = resolve(made(Centred)).build()
    find_transient(model, call, images(2))
    assert not transient(model)
    assert torch.equal(model(images()), made(Centred)(images()))


def test_an_activation_that_another_method_left_is_dropped():
    model = made(DictCache)
    model.features = {"a": [model.a(images())]}
    built = resolve(model).build()
    find_transient(built, call, images(2))
    assert (built.features, len(model.features)) == ({}, 1)


def test_what_a_part_that_the_adapter_skips_remembered_is_dropped():
    model = made(Remembers, called_on=images(7), mode=torch.no_grad)
    find_transient(model, lambda model, batch: model.a(batch), images(2))
    assert (model.last, model.log) == (None, [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("counted", ["pruned", "loaded"])
def test_thops_counters_are_no_part_of_a_model(counted, tmp_path):
    import thop

    models = {"pruned": made(DictCache), "loaded": made(DictCache)}
    thop.profile(models[counted], (images(1),), verbose=False)
    result = amc.prune(models["pruned"], images(), flops=0.5, episodes=2, recover=False)
    run = result.save(tmp_path / "run")
    assert not any("total_ops" in name for name in load_file(run / "model.safetensors"))
    assert torch.equal(amc.load(run, model=models["loaded"])(images()), result.model(images()))
    assert hasattr(models[counted], "total_ops")
