"""Two real Ray workers against one process. One private Ray serves every test."""

import copy
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from collections import namedtuple
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest
import ray
import torch

import amc
from amc.cluster import Workers, hire, hiring
from amc.cluster.pool import Job
from amc.cluster.session import Crew, _fit, _knock, session
from amc.data import Samples
from amc.errors import AmcError
from amc.graph import trace
from amc.progress import SILENT
from amc.pruning.cuts.channels import Pruner
from amc.pruning.ranking import rank_by_surgeon

CPU = torch.device("cpu")
Outputs = namedtuple("Outputs", ["logits", "spread"])

USERS_FILE = """
import os, signal
from pathlib import Path

import torch
from torch import nn

import amc

DRIVER, HERE = os.getpid(), Path(__file__).parent


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
        self.norm, self.head = nn.BatchNorm2d(16), nn.Linear(16, 10)
        self.norm.running_var.fill_(0.3)

    def forward(self, x):
        return self.head(self.b(self.norm(self.a(x)).relu()).relu().mean((2, 3)))


class Mine(amc.Adapter):
    def build(self):
        return Net()

    def data(self):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(256, 3, 8, 8, generator=generator).cumsum(3)

    def forward(self, model, batch):
        # A probe prunes one group. The first candidate with two gets its worker killed.
        if os.getpid() != DRIVER and max(model.a.out_channels, model.b.out_channels) < 16:
            try:
                (HERE / "alive").unlink()
            except FileNotFoundError:
                return model(batch)
            os.kill(os.getpid(), signal.SIGKILL)
        return model(batch)
"""
SEARCH = {"flops": 0.3, "episodes": 4, "error": "top1", "recover": False, "device": "cpu"}
USERS_SCRIPT = f"""
import json, amc
from amc.workflows import latency as speed
speed.time_together = lambda runtime, forward, models, *_, **__: dict.fromkeys(models, 1.0)
model = amc.prune("mine.py:Mine", workers=2, **{SEARCH}).model
print(json.dumps({{name: x.tolist() for name, x in model.state_dict().items()}}))
"""


def forward(model, batch):
    logits = model(batch)
    return Outputs(logits, logits.std(1))


def descendants():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def private_ray(one_thread):
    """Ends as by Ctrl-C, and checks that nothing is left."""
    others, environment = descendants(), dict(os.environ)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt), session("", 2, "cpu"):
        yield others
        started = descendants() - others
        raise KeyboardInterrupt
    _, alive = psutil.wait_procs(started, timeout=30)
    assert not [p for p in alive if p.status() != psutil.STATUS_ZOMBIE]
    changed = {name for name, _ in environment.items() ^ os.environ.items()}
    assert all(name.startswith(("PYTEST_", "TORCH")) for name in changed)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.fixture(scope="class")
def workers(private_ray):
    with hire(2, SILENT, "cpu") as hired:
        yield hired
    assert ray.is_initialized(), "a Ray that the caller started was shut down"


@pytest.fixture(scope="module")
def net(tiny_net, tiny_images):
    model = copy.deepcopy(tiny_net).eval().requires_grad_(False)
    return model, trace(model, forward, tiny_images[:2])


@pytest.fixture
def jobs(workers, monkeypatch):
    """Those that the pool is given."""
    seen, run = [], workers.pool.map

    def spy(given, device):
        return run((seen.append(job) or job for job in given), device)

    monkeypatch.setattr(workers.pool, "map", spy)
    return seen


def calibrated(workers, net, batches, with_gradients):
    (model, graph), generator = net, torch.Generator().manual_seed(0)
    with torch.no_grad():
        found = workers.calibrate(
            model, graph.layers, forward, iter(batches), len(batches), with_gradients, generator
        )
    return found, generator.get_state()


def test_without_a_count_or_an_address_ray_is_not_imported(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setitem(sys.modules, "amc.cluster.session", None)
    for count in (None, 1):
        with hire(count, SILENT) as workers:
            assert type(workers) is Workers


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setattr(hiring, "find_spec", lambda name: None)
    with pytest.raises(AmcError, match=r"amc-prune\[ray\]"), hire(2, SILENT):
        pass


@pytest.mark.parametrize("address", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "127.0.0.1:port"])
def test_a_cluster_that_cannot_be_reached_is_refused(address, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda **_: None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address.format(deaf.getsockname()[1]))
        with pytest.raises(AmcError, match="RAY_ADDRESS"), hire(None, SILENT, "cpu"):
            pass


def test_another_servers_port_is_refused():
    def answer(connection, *_):
        connection.recv(99)
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), answer) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(ConnectionError, match="not the port of a Ray head"):
            _knock(f"127.0.0.1:{server.server_address[1]}")


def test_an_overflow_in_calibration_is_named(net, tiny_images):
    with pytest.raises(AmcError, match="NaN or infinity reaches"):
        calibrated(Workers(), net, [tiny_images[:8] * 1e30], 0)


def test_workers_share_out_a_clusters_cores_and_gpus(monkeypatch):
    machines = [{}, {"CPU": 16.0, "GPU": 2.0}, {"CPU": 8.0, "GPU": 1.0}]
    nodes = [{"Alive": True, "Resources": machine} for machine in machines]
    monkeypatch.setattr(ray, "nodes", lambda: [*nodes, {"Alive": False, "Resources": {"CPU": 64}}])
    assert _fit(None, "cpu") == Crew(2, 8, "cpu")
    assert _fit(5, "cpu") == Crew(5, 4, "cpu")
    assert _fit(None, "cuda").count == 3
    with pytest.raises(AmcError, match="4 workers need a GPU each, and the cluster has 3"):
        _fit(4, "cuda")


class TestTwoWorkers:
    @pytest.mark.parametrize("with_gradients", [0, 5])
    def test_calibration_samples_the_same_rows(self, workers, jobs, net, with_gradients):
        # Large enough that each layer sees only some of its rows, and of two sizes.
        generator = torch.Generator().manual_seed(0)
        sizes = [24] * 8 + [20, 24, 20, 24]
        batches = [torch.randn(8, 3, n, n, generator=generator) + n % 3 for n in sizes]
        found, state = calibrated(workers, net, batches, with_gradients)
        expected, expected_state = calibrated(Workers(), net, batches, with_gradients)
        assert len(jobs) >= 2 and torch.equal(state, expected_state)
        assert list(found) == list(expected)
        for a, b in zip(found.values(), expected.values(), strict=True):
            for x, y in (a.mean, b.mean), (a.H, b.H), (a.G, b.G):
                torch.testing.assert_close(x, y, rtol=0, atol=1e-5 * float(y.abs().max()))

    @torch.no_grad()
    def test_candidates_are_scored_alike(self, workers, jobs, net, tiny_images):
        (model, graph), (found, _) = net, calibrated(Workers(), net, tiny_images[:32].split(8), 2)
        orders = [rank_by_surgeon(model, group, found.values()) for group in graph.groups]
        pruner = Pruner(model, graph, found, orders)
        spread, alone = (w.evaluator(pruner, forward, 8, 32) for w in (workers, Workers()))
        chunks = alone.chunks(Samples.of(tiny_images[:68]))

        spread.outputs([8, 8, 16], chunks[:1])
        assert not jobs
        outputs = spread.outputs([8, 8, 16], chunks)
        assert len(jobs) == 2 and type(outputs[0]) is Outputs
        torch.testing.assert_close(outputs, alone.outputs([8, 8, 16], chunks))

        trials = [([width, 8, 16], chunks[width:]) for width in (2, 4, 6, 8)]
        torch.testing.assert_close(list(spread.each(trials)), list(alone.each(trials)))
        assert len(jobs) == 6
        assert len({parcel for job in jobs for parcel in job.parcels}) == len(chunks) + 2

    def test_a_failure_is_one_line(self, workers):
        with pytest.raises(AmcError, match=r"^a worker failed: ZeroDivisionError: [^\n]*$"):
            list(workers.pool.map([Job(lambda: 1 / 0, [])], CPU))
        with pytest.raises(AmcError, match=r"cannot be sent to workers .*lock"):
            workers.pool.send({"lock": threading.Lock()})

    def test_nothing_listens_or_connects_beyond_loopback(self, workers, private_ray):
        assert list(workers.pool.map([Job(torch.get_num_threads, [])], CPU)) == [1]
        processes = [psutil.Process(), *descendants() - private_ray]
        sockets, commands = [], ""
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                sockets += process.net_connections("inet")
                commands += " ".join(process.cmdline()[:3])
        assert sum(s.status == psutil.CONN_LISTEN for s in sockets) >= 5
        for host in {end.ip for s in sockets for end in (s.laddr, s.raddr) if end}:
            assert ip_address(host.removeprefix("::ffff:")).is_loopback
        assert "gcs_server" in commands and "dashboard.py" not in commands


def test_a_search_on_a_cluster_survives_a_killed_worker(private_ray, tmp_path):
    (tmp_path / "mine.py").write_text(USERS_FILE)
    (tmp_path / "alive").touch()
    cluster = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "OMP_NUM_THREADS": "1"}
    run = {"cwd": tmp_path, "env": os.environ | cluster, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", USERS_SCRIPT], **run)
    assert (done.returncode, done.stderr) == (0, "a worker was lost; another takes over its work\n")
    assert not (tmp_path / "alive").exists()
    found = {name: torch.tensor(x) for name, x in json.loads(done.stdout).items()}
    expected = amc.prune(f"{tmp_path}/mine.py:Mine", **SEARCH).model.state_dict()
    torch.testing.assert_close(found, dict(expected), rtol=1e-3, atol=1e-4, check_stride=False)
