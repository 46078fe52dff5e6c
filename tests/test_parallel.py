"""Real workers against one process."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from support import own_model
from support.runs import breaking

import amc
from amc import parallel
from amc.agents.search import search
from amc.errors import AmcError
from amc.progress import SILENT, Stopwatch
from amc.training.loop import Trainer
from amc.workflows import effort, latency
from amc.workflows.workers import join_workers, start_workers

MODEL = "mine.py:Mine"
OPTIONS = ["--model", MODEL, "--flops", "0.4", "--agent", "sensitivity", "--device", "cpu"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """It holds the user's file. No process may outlive a test, nor any change to this one."""
    shutil.copy(own_model.__file__, tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(effort, "make_plan", effort.make_plan)
    monkeypatch.setattr(latency, "time_together", latency.time_together)
    before = set(psutil.Process().children(True)), torch.get_num_threads()
    yield tmp_path
    assert (set(psutil.Process().children(True)), torch.get_num_threads()) == before
    assert not torch.distributed.is_initialized() and "GLOO_SOCKET_IFNAME" not in os.environ


@contextmanager
def workers(count, work):
    with start_workers(count), join_workers(work, "cpu"):
        yield


def assert_like_one_process(found, **options):
    """On images this small, calibration samples every position, so only rounding differs."""
    expected = amc.prune(MODEL, **own_model.RULE | options).model.state_dict()
    torch.testing.assert_close(dict(found), dict(expected), rtol=1e-3, atol=1e-4)


def test_three_processes_share_out_a_map_and_listen_on_loopback_only():
    def refuse(x):
        if x == 4:
            raise AmcError("not four")

    def work():
        shared = parallel.map(lambda x: (x * x, parallel.size(), os.getpid()), range(7))
        with pytest.raises(AmcError, match="not four"):
            parallel.map(refuse, range(7))
        total = parallel.sum(torch.tensor(10.0 ** parallel.rank()))
        sockets = psutil.Process().net_connections("inet")
        hosts = [end.ip for each in sockets for end in (each.laddr, each.raddr) if end]
        found = parallel.gather((shared, float(total), parallel.map(str, [None]), hosts))
        return parallel.broadcast(found)

    with workers(3, work):
        found = work()
    for shared, total, short, hosts in found:
        assert [x[:2] for x in shared] == [(x * x, 1) for x in range(7)]
        assert (len({x[2] for x in shared}), total, short) == (3, 111, ["None"])
        assert hosts and all(ip_address(x.removeprefix("::ffff:")).is_loopback for x in hosts)


def test_a_script_with_its_own_class_and_no_main_guard_gets_the_model_of_one_process():
    script = Path("mine.py").read_text().replace('if __name__ == "__main__"', "if True")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    found = {name: torch.tensor(x) for name, x in json.loads(done.stdout).items()}
    assert_like_one_process(found, recover=False)


def test_workers_search_for_several_budgets_with_a_class_that_they_cannot_import(monkeypatch):
    spec = importlib.util.spec_from_file_location("nowhere", "mine.py")
    monkeypatch.setitem(sys.modules, "nowhere", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    results = amc.prune(
        module.Mine(), flops=[0.3, 0.6], episodes=7, workers=2, device="cpu", out="run"
    )
    for result, budget in zip(results, (0.3, 0.6), strict=True):
        original, *_, final = result.summary.models.values()
        assert 0.8 * budget < final.flops / original.flops <= budget
        assert final.divergence < 1.2 * result.summary.models["sensitivity"].divergence
    assert len(results[0].episodes) == 7


class Target(gymnasium.Env):
    """One step, whose best action is 0.7."""

    observation_space = gymnasium.spaces.Box(0, 1, (11,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(11, np.float32), {}

    def step(self, action):
        return self.reset()[0], -abs(action.item() - 0.7), True, False, {"rank": parallel.rank()}


def test_processes_take_turns_at_episodes_and_all_learn_from_all():
    def work():
        return parallel.gather(list(search("ddpg", Target, 1, 200, 0, cold_start=True)))

    with workers(2, work):
        first, second = work()
    explored = [outcome for outcome in first if not outcome.greedy]
    assert first == second and [x.info["rank"] for x in explored] == [0, 1] * 100
    assert explored[0].actions != explored[1].actions
    assert first[-1].greedy and first[-1].reward > -0.1


def test_workers_compress_like_one_process():
    options = {"size": 0.2, "epochs": 0.5, "agent": "sensitivity", "device": "cpu"}
    two, one = (amc.compress(MODEL, workers=n, **options) for n in (2, None))
    assert two.size <= 0.2 * two.original_bytes and two.size == pytest.approx(one.size, rel=0.05)
    found, expected = (list(x.summary.models.values())[-1].divergence for x in (two, one))
    assert found <= 2 * expected


def test_a_killed_worker_stops_the_run_which_then_resumes():
    Path("kill-1").touch()
    with pytest.raises(AmcError, match=r"^worker 1 stopped: exit status -9; go on with --resume"):
        amc.prune(MODEL, workers=2, out="run", **own_model.RULE)
    assert list(Path("run/unfinished").glob("widths_*"))
    assert_like_one_process(amc.prune(MODEL, resume="run", workers=1).model.state_dict())


def test_a_recovery_that_workers_began_is_finished_by_one_process(monkeypatch):
    """Their steps are half as many, on batches twice as large. The first of six is saved."""
    monkeypatch.setattr("amc.storage.run.INTERVAL", 0)
    monkeypatch.setattr("amc.storage.run.MAX_OVERHEAD", float("inf"))
    steps = breaking(monkeypatch, Trainer, "_step", 4)
    with pytest.raises(KeyboardInterrupt):
        amc.prune(MODEL, workers=2, out="run", **own_model.RULE)
    steps.append(None)
    summary = amc.prune(MODEL, resume="run", workers=1).summary
    assert (len(steps) - 5, summary.counts["recovery_steps"]) == (10, 12)


def test_bad_input_that_only_a_worker_meets_is_no_reason_to_resume():
    def work():
        if parallel.rank():
            raise AmcError("sample 9 holds NaN")
        parallel.gather(None)

    with (
        pytest.raises(AmcError, match=r"^sample 9 holds NaN$") as raised,
        workers(2, work),
    ):
        work()
    assert type(raised.value) is AmcError


def test_a_failed_worker_ends_a_phase_in_which_no_process_waits_for_another():
    def work():
        for _ in Stopwatch(SILENT).track(range(6000), "endless"):
            time.sleep(0.01 / (1 - parallel.rank()))

    with (
        pytest.raises(AmcError, match="worker 1 stopped: ZeroDivisionError"),
        workers(2, work),
    ):
        work()


def test_workers_end_with_a_killed_leader():
    """They hold its standard error, so that is closed only once they have ended."""
    Path("kill-0").touch()
    command = [sys.executable, "-m", "amc.train", *OPTIONS, "--workers", "2", "--out", "run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == -9 and "Traceback" not in done.stderr


def test_train_under_torchrun_saves_and_prints_once():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port} -m amc train"
    command = [sys.executable, *launcher.split(), *OPTIONS, "--no-recover"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("Saved.")) == (0, 1), done.stderr
    [run] = Path("checkpoints").iterdir()
    assert_like_one_process(amc.load(run, model=MODEL).state_dict(), recover=False)


def test_what_cannot_be_sent_is_named():
    model = own_model.Mine()
    model.lock = threading.Lock()
    with pytest.raises(AmcError, match=r"cannot be sent to workers: .*lock"):
        amc.prune(model, workers=2, **own_model.RULE)


def test_more_workers_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(AmcError, match="3 workers need a GPU each, and there are 2"):
        amc.prune(MODEL, workers=3)
