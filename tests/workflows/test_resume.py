"""Nothing is lost to SIGKILL, Ctrl-C or a full disk, and a resumed run is the unbroken one."""

import errno
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT
from support.project import IMAGES
from support.runs import breaking, flops_of, same_weights

import amc
from amc.data.fingerprint import fingerprint
from amc.envs.adapters import resolve
from amc.envs.pruning import ChannelPruningEnv
from amc.graph import ChannelGraph
from amc.result import Result
from amc.search.scoring import RotatingScore
from amc.storage import run as runs
from amc.storage.steps import read_step, write_step
from amc.training.optimizer import WhitenedAdam
from amc.workflows.pruner import Pruner
from amc.workflows.request import open_request

pytestmark = pytest.mark.usefixtures("short_plans")

OWN = "--model net.py:build"
TRAIN = f"train {OWN} --weights weights.pt {IMAGES} --data data.npz --episodes 8 --seed 1"


@pytest.fixture(autouse=True)
def saving_often(monkeypatch):
    monkeypatch.setattr(runs, "INTERVAL", 0)
    monkeypatch.setattr(runs, "MAX_OVERHEAD", float("inf"))
    monkeypatch.setattr(Result, "_report", lambda *_: None)


def killed(folder, kills, line):
    script = [sys.executable, ROOT / "tests/support/killing.py", str(kills)]
    printed = subprocess.check_output([*script, *shlex.split(line)], cwd=folder, timeout=280)
    whole, found = json.loads(printed)
    assert [each[:3] for each in found] == [[0, whole, False]] * kills
    return [each[3] for each in found]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_run_that_is_killed_at_any_moment_resumes_to_the_same_model(project):
    folder = project[0]
    np.savez(folder / "few.npz", x=np.load(folder / "data.npz")["x"][:64])
    killed(
        folder, 20, TRAIN.replace("data.npz", "few.npz").replace("--episodes 8", "--episodes 12")
    )
    killed(folder, 5, f"finetune train-whole {OWN} --weights weights.pt --data data.npz --epochs 4")


@pytest.fixture(scope="module")
def options(tiny_net, tiny_images):
    return {"model": tiny_net, "data": tiny_images[:64], "episodes": 8, "device": "cpu"}


@pytest.mark.parametrize("more", [{}, {"agent": "td3", "flops": [0.4, 0.6], "data": None}])
def test_ctrl_c_leaves_a_model_and_no_work_is_done_twice(
    more, options, tiny_net, tiny_images, tmp_path, monkeypatch
):
    options, run = options | more | {"input_size": 8}, tmp_path / "run"
    scores = breaking(monkeypatch, RotatingScore, "__call__", 0)
    steps = breaking(monkeypatch, WhitenedAdam, "step", 0)
    whole, work = amc.prune(**options), (len(scores), len(steps))
    scores.clear(), steps.clear()

    breaking(monkeypatch, ChannelPruningEnv, "step", 17)
    with pytest.raises(KeyboardInterrupt):
        amc.prune(**options, out=run)
    best = amc.load(run, tiny_net)
    assert flops_of(best, tiny_images) <= np.max(options.get("flops", 0.5)) * flops_of(
        tiny_net, tiny_images
    )
    breaking(monkeypatch, WhitenedAdam, "step", 9)
    with pytest.raises(KeyboardInterrupt):
        amc.prune(tiny_net, options["data"], resume=run)
    resumed = amc.prune(**options, resume=run)

    assert (len(scores), len(steps)) == work
    for a, b in zip(whole, resumed, strict=True) if more else [(whole, resumed)]:
        assert same_weights(a.model, b.model) and a.episodes == b.episodes
        assert same_weights(a.model, amc.load(run / a.label if more else run, tiny_net))
    assert not (run / "unfinished").exists()


def test_a_full_disk_at_any_write_loses_nothing(options, tiny_net, tmp_path, monkeypatch):
    options = options | {"episodes": 2}
    whole, full = amc.prune(**options), OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(runs, "INTERVAL", 1e9)
    run, failures, write = tmp_path / "run", set(), Path.write_bytes

    def half_written(path, content):
        if path.name in failures or "request" in path.name:
            return write(path, content)
        failures.add(path.name), write(path, content[: len(content) // 2])
        raise full

    monkeypatch.setattr(Path, "write_bytes", half_written)
    for attempt in range(20):
        try:
            amc.prune(**options, **{"resume" if attempt else "out": run})
            break
        except amc.AmcError as error:
            assert "No space left" in str(error) and f"--resume {run}" in str(error)
    assert attempt > 6 and same_weights(whole.model, amc.load(run, tiny_net))


@pytest.fixture
def stopped(cli, monkeypatch):
    if not Path("stopped").exists():
        breaking(monkeypatch, ChannelPruningEnv, "step", 7)
        status, _, error = cli(f"{TRAIN} --out stopped")
        assert status == 130 and "best model so far opens as stopped" in error
        assert f"train --resume stopped {OWN}" in error
        np.savez("other.npz", **dict(np.load("data.npz"), y=np.load("data.npz")["y"][::-1]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --resume stopped", "give your model again"),
        (f"train --resume stopped {OWN} --seed 0", "other --seed: 1 then, 0 now"),
        (f"train --resume stopped {OWN} --flops=0.4", "other --flops: 0.5 then, 0.4 now"),
        (f"train --resume stopped {OWN} --no-recover", "other --recover"),
        (f"train --resume stopped {OWN} --weights other.pt", "other weights"),
        (f"train --resume stopped {OWN} --data other.npz", "other data (content)"),
        (f"train --resume stopped {OWN} --test-data data.npz", "other test data"),
        (f"train --resume stopped {OWN} --mean 0.4", "other preprocessing (mean)"),
        (f"train --resume stopped {OWN} --out elsewhere", "leave out --out"),
        (f"finetune --resume stopped {OWN}", "started by amc train"),
        (f"{TRAIN} --out stopped", "unfinished run: --resume"),
        ("train --resume empty", "no run to resume"),
        ("train --resume nowhere", "no run to resume"),
    ],
)
def test_a_resume_that_differs_is_refused_and_changes_nothing(cli, stopped, line, cause):
    def files():
        return {f: f.read_bytes() for f in Path("stopped").rglob("*.*")}

    before, (status, _, error) = files(), cli(line)
    assert status == 1 and cause in error and error.count("\n") == 1
    assert files() == before and not Path("nowhere").exists()


def test_a_run_resumes_from_anywhere_with_moved_data_and_then_is_finished(
    cli,
    stopped,
    tmp_path,
    monkeypatch,
):
    shutil.copytree("stopped", tmp_path / "run"), shutil.copy("data.npz", tmp_path / "moved.npz")
    line = f"train --resume run --model {Path('net.py').absolute()}:build --flops 50% --seed 1"
    monkeypatch.chdir(tmp_path)
    assert cli(f"{line} --data moved.npz")[0] == 0
    assert json.loads(Path("run/settings.json").read_text())["episodes"] == 8
    assert cli(line)[:2] == (0, "run is finished: there is nothing to resume\n")


def test_two_processes_cannot_write_one_run(tmp_path):
    with open_request(amc.Settings, {"model": "lenet5"}, out=tmp_path / "run"):
        for option in ("--resume", "--out"):
            line = [
                sys.executable,
                "-m",
                "amc.train",
                "--model",
                "lenet5",
                option,
                tmp_path / "run",
            ]
            other = subprocess.run(line, capture_output=True, text=True)
            assert other.returncode == 1 and "another process is writing" in other.stderr
        assert (tmp_path / "run/unfinished/request.json").exists()


def test_a_folder_of_the_users_own_called_unfinished_is_left_alone(cli, tmp_path):
    (thesis := tmp_path / "unfinished/thesis.txt").parent.mkdir()
    thesis.write_text("mine")
    assert cli(f"train --resume {tmp_path}")[0] == cli(f"{TRAIN} --out {tmp_path}")[0] == 1
    assert list(thesis.parent.iterdir()) == [thesis]


def test_another_architecture_with_the_same_weights_is_refused(cli, stopped):
    Path("tanh.py").write_text(Path("net.py").read_text().replace("ReLU", "Tanh"))
    assert (
        "other architecture (operators)" in cli("train --resume stopped --model tanh.py:build")[2]
    )


def test_a_run_from_0_3_0_resumes_though_it_listed_the_operators_otherwise(
    options, tmp_path, monkeypatch
):
    def calibrate_and_stop(signature, **folder):
        monkeypatch.setattr(ChannelGraph, "signature", lambda _: signature)
        with pytest.raises(KeyboardInterrupt):
            breaking(monkeypatch, Pruner, "solve", 1)
            amc.prune(**options, **folder)

    calibrate_and_stop({"operators": "a", "groups": "b"}, out=tmp_path / "run")
    calibrate_and_stop({"calls": "c", "groups": "b"}, resume=tmp_path / "run")
    with pytest.raises(amc.AmcError, match=r"architecture \(groups\)"):
        calibrate_and_stop({"calls": "c", "groups": "d"}, resume=tmp_path / "run")


def test_only_a_file_of_code_must_be_named_again(tmp_path):
    with open_request(amc.Settings, {"model": "timm:regnetx_002.pycls_in1k"}, out=tmp_path):
        pass
    with open_request(amc.Settings, {}, resume=tmp_path) as request:
        assert request.inputs.model == "timm:regnetx_002.pycls_in1k"


def test_bad_input_leaves_no_folder(cli):
    assert cli(f"train {OWN} {IMAGES} --data nowhere --out new/run")[0] == 1
    assert not Path("new").exists()


def test_a_crash_while_the_files_are_moved_is_mended_by_resuming(tmp_path, monkeypatch):
    def save(path):
        path.mkdir(parents=True), (path / "manifest.json").write_text(path.name)

    monkeypatch.chdir(tmp_path)
    breaking(monkeypatch, runs, "move_into", 1)
    with (
        pytest.raises(KeyboardInterrupt),
        open_request(amc.Settings, {}, default_folder=True) as request,
    ):
        request.run.claim_default("net-a")
        request.run.publish({"a": save, "b": save}, "net")
    with pytest.raises(runs.Finished):
        amc.prune(resume="checkpoints/net-a")
    found = sorted(path.as_posix() for path in Path("checkpoints").glob("*/*"))
    assert found == ["checkpoints/net-a/manifest.json", "checkpoints/net-b/manifest.json"]


def test_the_fingerprint_sees_one_changed_sample(tiny_net, tiny_images, tmp_path):
    adapter = resolve(tiny_net, None, 8, 0.5, 0.25)

    def of(data):
        return fingerprint(data, adapter.samples(data))

    changed = tiny_images.clone()
    changed[101, 0, 0, 0] += 1
    assert of(tiny_images) == of(tiny_images.clone()) != of(changed)
    for i in range(9):
        Image.new("RGB", (8, 8), (i, 0, 0)).save(tmp_path / f"{i}.bmp")
    before = of(tmp_path)
    (tmp_path / ".DS_Store").write_text("x"), (tmp_path / "3.bmp").touch()
    assert of(tmp_path) == before
    Image.new("RGB", (8, 8), "white").save(tmp_path / "3.bmp")
    assert of(tmp_path) != before


def test_a_step_gives_back_what_it_was_given(tmp_path):
    value = {"a": [torch.eye(2).T, np.arange(3)[::-1]], "b": 2**100, "c": 0.1 + 0.2}
    write_step(path := tmp_path / "entry.safetensors", value)
    torch.testing.assert_close((found := read_step(path))["a"][0], torch.eye(2))
    assert found["a"][1].tolist() == [2, 1, 0] and (found["b"], found["c"]) == (2**100, 0.1 + 0.2)
    path.write_bytes(b"cut")
    with pytest.raises(amc.AmcError, match="damaged"):
        read_step(path)
