"""Start a private Ray or join a cluster, and leave this process as it was found.

Ray has no public switch for some of this, so the extra is held to one minor version.
"""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
import torch
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from amc.errors import AmcError, first_line

CONNECT_SECONDS = 5
HTTP2_PREFACE, HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
QUIET: dict[str, Any] = {"log_to_driver": False, "configure_logging": False}


@dataclass(frozen=True)
class Crew:
    """The workers to start. All are alike, so a result does not depend on which one gave it."""

    count: int
    threads: int
    device: str


@contextmanager
def session(address: str, count: int | None, device: str) -> Iterator[Crew]:
    """In the caller's own Ray if one is running, else at `address`, else in a private one."""
    if ray.is_initialized():
        yield _fit(count, device)
    elif address:
        with _running(address):
            yield _fit(count, device)
    else:
        assert count is not None
        gpus = count if device == "cuda" else 0
        if gpus > (found := torch.cuda.device_count()):
            raise AmcError(f"{count} workers need a GPU each, and this machine has {found}")
        threads = max(torch.get_num_threads() // count, 1)
        with _running("", count * threads, gpus):
            yield Crew(count, threads, device)


def _fit(count: int | None, device: str) -> Crew:
    """As many threads as the cluster's machines can give to each worker."""
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores = [int(machine["CPU"]) for machine in machines if machine.get("CPU", 0) >= 1]
    gpus = sum(int(machine.get("GPU", 0)) for machine in machines)
    most, unit = (gpus, "GPU") if device == "cuda" else (sum(cores), "CPU")
    count = count or (gpus if device == "cuda" else len(cores))
    if not 0 < count <= most:
        raise AmcError(f"{count or 'the'} workers need a {unit} each, and the cluster has {most}")
    fitting = (
        n for n in range(max(cores, default=0), 0, -1) if sum(c // n for c in cores) >= count
    )
    return Crew(count, next(fitting, 1), device)


@contextmanager
def _running(address: str, cpus: int = 0, gpus: int = 0) -> Iterator[None]:
    with ExitStack() as stack:
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # Otherwise Ray prints a page about each worker that dies, whatever the log level.
        stack.enter_context(patch("ray._private.worker.print_to_stdstream", _nothing))
        # Otherwise Ray turns a loopback address into this machine's public one.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        with _undone_by(stack):
            stack.callback(_stop)
            if address:
                _join(address)
            else:
                _start(cpus, gpus)
        yield


def _start(cpus: int, gpus: int) -> None:
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # loopback, in its processes too
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # or Ray would write one under ~/.ray
    AuthenticationTokenLoader.instance().reset_cache()
    # Even with the dashboard and usage statistics off, that server would run, and would ask three
    # clouds' metadata services where it is. So would the search for TPUs, on finding one.
    with _uninterrupted(), patch("ray._private.node.Node.start_api_server", _nothing):
        try:
            machine: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus, "resources": {"TPU": 0}}
            ray.init("local", include_dashboard=False, **QUIET | machine)
        except (OSError, RuntimeError, ValueError) as error:
            raise AmcError(f"Ray did not start: {first_line(error)}") from error


def _join(address: str) -> None:
    if "://" in address:
        raise AmcError(f"RAY_ADDRESS must be auto or the head's HOST:PORT, not {address}")
    os.environ.update(RAY_gcs_server_port_wait_time_s="1")  # one attempt, in place of twenty
    try:
        found = str(services.canonicalize_bootstrap_address(address))
        _knock(found)
        ray.init(found, **QUIET)
    except (OSError, RuntimeError, ValueError, OverflowError, AuthenticationError) as error:
        raise AmcError(f"cannot join RAY_ADDRESS={address}: {first_line(error)}") from error


def _knock(address: str) -> None:
    """Ray itself takes most of a minute to give up on a wrong address."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS) as connection:
        if "RAY_USE_TLS" not in os.environ:
            connection.sendall(HTTP2_PREFACE)
            if connection.recv(4, socket.MSG_WAITALL)[3:] != HTTP2_SETTINGS:
                raise ConnectionError("that is not the port of a Ray head (by default 6379)")


def _stop() -> None:
    """End a private Ray. A cluster is only left."""
    with _uninterrupted():
        ray.shutdown(wait_for_processes=True)
        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _undone_by(stack: ExitStack) -> Iterator[None]:
    """When `stack` closes, undo what this block does to the environment and to SIGTERM."""
    before, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    changed: set[str] = set()

    def undo() -> None:
        for name in changed - before.keys():
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in changed & before.keys()})
        if handler is not None and _in_main_thread():
            signal.signal(signal.SIGTERM, handler)

    stack.callback(undo)
    try:
        yield
    finally:
        changed.update(name for name, _ in before.items() ^ os.environ.items())


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C: a Ray that is half started or stopped loses track of its processes."""
    if not _in_main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _nothing(*args: object, **kwargs: object) -> None:
    pass
