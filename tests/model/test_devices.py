"""What GPUs need of a run, checked on the CPU."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import amc
from amc import parallel
from amc.data.datasets import from_object
from amc.model import device as runtime
from amc.training import loader, loop
from amc.workflows.workers import join_launcher


@pytest.mark.parametrize("callers_block", [nullcontext(), torch.autocast("cpu")])
def test_training_in_bfloat16_sees_each_steps_weights(callers_block):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(5, 19), nn.ReLU(), nn.Linear(19, 3)), torch.randn(64, 5)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    with callers_block, runtime.working(0, "cpu"), torch.enable_grad():
        for _ in range(40):
            with torch.autocast("cpu", torch.bfloat16):
                losses.append((model(x) - x[:, :3]).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < 0.05 * losses[0]
    assert torch.is_autocast_cache_enabled()


def test_fine_tuning_gains_as_much_in_bfloat16_as_in_float32(monkeypatch, tmp_path):
    torch.manual_seed(0)
    layers = nn.Linear(12, 45), nn.ReLU(), nn.Linear(45, 37), nn.ReLU(), nn.Linear(37, 5)
    model, x = nn.Sequential(*layers).eval(), 3 * torch.randn(1024, 12)
    options = {"agent": "uniform", "recover": False, "flops": 0.3, "device": "cpu"}
    run, kinds = amc.prune(model, x, **options).save(tmp_path / "run"), set()
    model[1].register_forward_hook(lambda _, __, y: kinds.add(y.dtype))

    def error_after_tuning(bfloat16):
        monkeypatch.setattr(loop, "_has_bfloat16", lambda _: bfloat16)
        with torch.autocast("cpu"):
            tuned = amc.finetune(run, x, model=model, epochs=12, batch_size=32, device="cpu").model
        return (tuned(x) - model(x)).square().mean()

    before, exact = (amc.load(run, model)(x) - model(x)).square().mean(), error_after_tuning(False)
    assert exact < 0.98 * before and torch.bfloat16 not in kinds
    assert before - error_after_tuning(True) > 0.7 * (before - exact)
    assert torch.bfloat16 in kinds


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_cudnn_is_off_only_for_an_rnn_that_needs_a_backward(kind):
    conv, rnn, seen = nn.Conv1d(3, 3, 1), kind(5, 5, 2, dropout=0.5).eval(), []
    x = torch.randn(2, 3, 5, requires_grad=True)
    expected = conv(rnn(x)[0])
    for module in (conv, rnn):
        module.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.enabled))
    with runtime._differentiable_rnns():
        assert torch.equal(conv(rnn(x)[0]), expected)
        with torch.no_grad():
            rnn(x)
        checkpoint(rnn, x, use_reentrant=False)[0].sum().backward()
        with pytest.raises(RuntimeError):
            rnn(x[..., :2])
        conv(x)
    rnn(x)
    assert seen == [False, True, True, False, False, False, True, True]


def test_a_callers_group_that_takes_no_cpu_tensors_is_enough(monkeypatch):
    """Like NCCL's, this group has a backend for CUDA alone."""
    dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(()))
        with join_launcher():
            monkeypatch.setattr(parallel, "size", lambda: 2)  # or it would not communicate
            assert parallel.mean(torch.tensor(3.0)) == 1.5
            assert parallel.broadcast({"batch": 8}) == {"batch": 8}
            model = nn.Linear(2, 1)
            wrapped = parallel.data_parallel(model)
            wrapped(torch.ones(1, 2)).backward()
            assert model.bias.grad == 1
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


class OnGpu(torch.Tensor):
    """It stands for a CUDA tensor, and what is computed from it comes back on the CPU."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl


class Augmented(torch.utils.data.Dataset):
    def __init__(self, kind):
        self.kind = kind

    def __len__(self):
        return loader.READ_AHEAD_FROM

    def __getitem__(self, index):
        return torch.ones(3).as_subclass(self.kind) * index


@pytest.mark.parametrize("kind", [torch.Tensor, OnGpu])
def test_readers_are_forked_only_for_data_that_needs_no_gpu(kind):
    samples = from_object(Augmented(kind))
    batches = loader.Loader(samples, 8, torch.device("cuda"), torch.Generator())
    assert bool(batches._readers()) == (kind is torch.Tensor)
