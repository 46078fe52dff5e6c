"""`amc finetune`, alone and under torchrun."""

import copy
import json
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from support.project import IMAGES
from support.runs import breaking, same_weights
from torch.nn import functional as F

import amc
from amc.result import Result
from amc.training import loop, recipes
from amc.training.distil import Student
from amc.training.optimizer import WhitenedAdam

pytestmark = pytest.mark.usefixtures("short_plans")


@pytest.fixture(scope="module")
def run(tiny_net, tiny_images, tmp_path_factory):
    options = {"flops": 0.2, "agent": "sensitivity", "recover": False, "seed": 3}
    result = amc.prune(tiny_net, tiny_images[:128], **options)
    return result.save(tmp_path_factory.mktemp("runs") / "run")


@pytest.fixture
def tune(run, tiny_net, tiny_images, monkeypatch):
    monkeypatch.setattr(Result, "_report", lambda *_: None)
    usual = {"data": tiny_images[:128], "model": tiny_net, "epochs": 2, "device": "cpu"}
    return lambda path=run, **options: amc.finetune(path, **usual | options)


def test_it_follows_the_original_better_and_leaves_the_run_alone(
    tune, run, tiny_net, tiny_images, tmp_path
):
    before, unseen = {file: file.read_bytes() for file in run.iterdir()}, tiny_images[128:]
    result = tune(epochs=8, test_data=unseen, out=tmp_path / "new")
    wanted = tiny_net(unseen).log_softmax(1)
    old, new = (
        F.kl_div(
            model(unseen).log_softmax(1), wanted, reduction="batchmean", log_target=True
        ).item()
        for model in (amc.load(run, tiny_net), amc.load(tmp_path / "new", tiny_net))
    )
    assert new < 0.95 * old
    metrics = result.summary.models
    assert [metrics[x].divergence for x in ("pruned", "finetuned")] == pytest.approx(
        [old, new], 0.01
    )
    assert metrics["pruned"].flops == metrics["finetuned"].flops
    assert result.summary.counts["steps"] == 8 * (result.summary.counts["training"] // 8)
    assert {file: file.read_bytes() for file in run.iterdir()} == before


def test_a_training_that_harms_gives_the_model_back(tune, run, tiny_net, monkeypatch):
    monkeypatch.setattr(recipes, "FINETUNE", replace(recipes.FINETUNE, learning_rate=1e3))
    assert same_weights(tune().model, amc.load(run, tiny_net))


def test_it_holds_out_what_the_run_did_whatever_its_seed(tune, run, tmp_path):
    reported = json.loads((run / "results.json").read_text())["models"]["pruned"]["divergence"]
    first = tune(seed=5, out=tmp_path / "first").summary.models
    second = tune(tmp_path / "first", seed=6).summary.models
    assert first["pruned"].divergence == pytest.approx(reported, rel=1e-3)
    assert second["pruned"].divergence == pytest.approx(first["finetuned"].divergence, rel=1e-3)


def test_labels_are_used_where_there_are_any(tune, tiny_net, tiny_images):
    images = tiny_images[:128]
    labelled = tune(data=(images, tiny_net(images).argmax(1)))
    assert not same_weights(labelled.model, tune().model)
    assert labelled.summary.models["original"].score == 1


def test_ctrl_c_leaves_the_best_and_resuming_ends_as_if_unbroken(
    tune, run, tiny_net, tmp_path, monkeypatch
):
    whole = tune(epochs=3)
    monkeypatch.setattr("amc.storage.run.Run.due", lambda _: True)
    calls = breaking(monkeypatch, WhitenedAdam, "step", 30)
    with pytest.raises(KeyboardInterrupt):
        tune(epochs=3, out=tmp_path / "new")
    assert not same_weights(amc.load(tmp_path / "new", tiny_net), amc.load(run, tiny_net))
    with pytest.raises(amc.AmcError, match="other --epochs"):
        tune(None, resume=tmp_path / "new")
    assert same_weights(tune(None, epochs=3, resume=tmp_path / "new").model, whole.model)
    assert len(calls) == whole.summary.counts["steps"] + 1


def test_a_time_limit_is_filled_and_kept(tune, monkeypatch):
    steps = breaking(monkeypatch, WhitenedAdam, "step", 0)
    monkeypatch.setattr(time, "monotonic", lambda: len(steps))
    assert 30 < tune(epochs=None, time_limit=40).summary.seconds["total"] <= 40
    with pytest.raises(amc.AmcError, match="too short"):
        tune(time_limit=1)


def test_an_adapter_with_a_smaller_input_and_other_outputs(tiny_net, tiny_images, tmp_path):
    class Embedding(amc.Adapter):
        def build(self):
            return copy.deepcopy(tiny_net)

        def data(self):
            return {"image": tiny_images[:64]}

        def forward(self, model, batch):
            return {"vector": model(batch["image"])}

    pruned = amc.prune(Embedding(), flops=0.2, resolution=6, agent="uniform", recover=False)
    result = amc.finetune(pruned.save(tmp_path / "run"), model=Embedding(), epochs=6)
    assert result.resolution == [6, 6] and result.kept == pruned.kept
    assert result.summary.final.divergence < pruned.summary.final.divergence


def test_mixed_precision_learns_as_much(tune, monkeypatch):
    exact, precisions, forward = tune().summary.final.divergence, [], Student.forward
    monkeypatch.setattr(loop, "_has_bfloat16", lambda _: True)
    monkeypatch.setattr(
        Student, "forward", lambda s, *a: precisions.append(s.precision) or forward(s, *a)
    )
    result = tune()
    assert precisions[-1] == torch.bfloat16
    assert {p.dtype for p in result.model.parameters()} == {torch.float32}
    assert result.summary.final.divergence == pytest.approx(exact, rel=0.3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": None}, "give --data"),
        ({"model": None}, "your own model"),
        ({"batch_size": 7}, "multiple of 2"),
        ({"epochs": 0}, "above 0"),
    ],
)
def test_bad_input(tune, options, cause):
    with pytest.raises(amc.AmcError, match=cause):
        tune(**options)


def test_the_original_is_needed(tune, tiny_net):
    other = copy.deepcopy(tiny_net)
    other[-1].bias.data += 1
    with pytest.raises(amc.AmcError, match="give --weights"):
        tune(model=other)


@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
def test_two_processes_under_torchrun_agree_with_one(cli, monkeypatch):
    own = "--model net.py:build --weights weights.pt --data data.npz --device cpu"
    assert cli(f"train {own} {IMAGES} --agent uniform --no-recover --out start")[0] == 0
    line = f"finetune start {own} --epochs 2"
    status, output, _ = cli(line)
    assert status == 0 and "checkpoints/start-finetuned/report.html" in output

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port} -m amc"
    command = [sys.executable, *shlex.split(f"{launcher} {line} --out two")]
    output = subprocess.check_output(command, text=True, timeout=200)
    assert output.count("Saved.") == 1

    architecture = amc.envs.adapters.resolve("net.py:build")
    start, one, two = (
        torch.nn.utils.parameters_to_vector(amc.load(run, architecture).parameters())
        for run in ("start", "checkpoints/start-finetuned", "two")
    )
    assert (one - two).norm() < 0.02 * (one - start).norm()


@pytest.mark.parametrize(("unit", "used"), [("amx_bf16", True), ("avx512_bf16", False)])
def test_a_cpu_needs_matrix_units_for_mixed_precision(tune, monkeypatch, unit, used):
    precisions, forward = set(), Student.forward
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {unit: True})
    monkeypatch.setattr(
        Student, "forward", lambda s, *a: precisions.add(s.precision) or forward(s, *a)
    )
    tune()
    assert (torch.bfloat16 in precisions) == used
