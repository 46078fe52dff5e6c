"""Form a run's group of processes: join a launcher's, or start workers on this machine."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from amc.errors import AmcError, WorkerLost, first_line
from amc.parallel import Group, started, within

LOOPBACK = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
PATIENCE = timedelta(days=1)
"""A process may wait while another measures a large test set. One that dies is noticed at once."""
BAD_INPUT = 2
"""The exit status of a worker that has met an `AmcError`."""


def launched_rank() -> int | None:
    """The rank that torchrun, or the caller's own process group, gives this process."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return None if os.environ.get("WORLD_SIZE", "1") == "1" else int(os.environ.get("RANK", 0))


@contextmanager
def join_launcher() -> Iterator[None]:
    """Work with the processes that torchrun started, or that the caller has set up."""
    import torch
    import torch.distributed as dist

    with ExitStack() as stack:
        if not dist.is_initialized():
            try:
                stack.enter_context(_process_group(torch.cuda.is_available()))
            except (ValueError, dist.DistError) as error:
                cause = first_line(error)
                raise AmcError(f"WORLD_SIZE is set, but no group was joined: {cause}") from error
        cpu: Any = None
        if "cpu:" not in dist.get_backend_config():
            cpu = dist.new_group(backend="gloo", timeout=PATIENCE)
            stack.callback(dist.destroy_process_group, cpu)
        local = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
        yield stack.enter_context(within(Group(dist.get_rank(), dist.get_world_size(), local, cpu)))


@contextmanager
def start_workers(count: int) -> Iterator[None]:
    """Start all but one of `count` processes on this machine. They import PyTorch, wait for
    `join_workers`, and end with this context."""
    token = started.set(workers := list[subprocess.Popen[bytes]]())
    try:
        workers += (_start_worker() for _ in range(1, count))
        yield
    finally:
        started.reset(token)
        for worker in workers:
            worker.kill()
            with suppress(BrokenPipeError):
                worker.communicate()


@contextmanager
def join_workers(work: Callable[[], object], device: str | None) -> Iterator[None]:
    """Lead the workers that were started, while they call `work`."""
    import torch

    count = len(workers := started.get()) + 1
    gpus = torch.cuda.device_count() if device in (None, "cuda") else 0
    if 0 < gpus < count:
        raise AmcError(f"{count} workers need a GPU each, and there are {gpus}")
    packed = _with_its_code(work)
    threads = max(torch.get_num_threads() // count, 1)
    with tempfile.TemporaryDirectory(prefix="amc-") as folder, ExitStack() as stack:
        try:
            for number, worker in enumerate(workers, 1):
                assert worker.stdin and worker.stdout
                pickle.dump((folder, number, count, gpus, threads, packed), worker.stdin)
                worker.stdin.flush()
            if not all(worker.stdout and worker.stdout.read(1) for worker in workers):
                raise WorkerLost("a worker did not start")
            stack.enter_context(_local_group(folder, 0, count, gpus, threads))
            yield
        except (WorkerLost, RuntimeError, BrokenPipeError) as error:  # DDP raises the second
            if lost := _cause_of_loss(workers, Path(folder)):
                raise lost from error
            raise
        finally:
            for worker in workers:  # or leaving the process group might wait for them
                worker.kill()


def _with_its_code(work: Callable[[], object]) -> bytes:
    """A module that no import would find, such as one loaded by its path, is pickled by value."""

    @cache
    def importable(name: str) -> bool:
        return name == "__main__" or any(each.find_spec(name, None) for each in sys.meta_path)

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            own = type(module) is ModuleType and vars(module).get("__name__") == name
            if own and vars(module).get("__file__") and not importable(name.partition(".")[0]):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(work)
        except (pickle.PicklingError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            cause = first_line(error)
            raise AmcError(f"the model or its data cannot be sent to workers: {cause}") from error


def _start_worker() -> subprocess.Popen[bytes]:
    """In a process group of its own, so that Ctrl-C reaches only the leader."""
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": paths},
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _serve() -> None:
    """A worker's program. It ends when the leader does, which closes its standard input."""
    ready = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    import torch

    try:
        folder, number, count, gpus, threads, packed = pickle.load(sys.stdin.buffer)
    except EOFError:
        return
    torch.set_num_threads(threads)
    threading.Thread(target=lambda: os._exit(len(os.read(0, 1)) + 1), daemon=True).start()
    with ExitStack() as stack:
        try:
            work = pickle.loads(packed)
            os.write(ready, b"1")
            stack.enter_context(_local_group(folder, number, count, gpus, threads))
            work()
        except WorkerLost:
            os._exit(0)
        except Exception as error:  # the leader reports it
            cause = error if isinstance(error, AmcError) else repr(error)
            Path(folder, f"{number}.txt").write_text(str(cause), "utf-8", "replace")
            os._exit(BAD_INPUT if isinstance(error, AmcError) else 1)
    os._exit(0)


def _cause_of_loss(workers: Sequence[subprocess.Popen[bytes]], folder: Path) -> AmcError | None:
    """Why a worker has stopped; None if none has failed."""
    for number, worker in enumerate(workers, 1):
        with suppress(subprocess.TimeoutExpired):
            if status := worker.wait(1 / len(workers)):
                file = folder / f"{number}.txt"
                cause = file.read_text("utf-8") if file.exists() else f"exit status {status}"
                lost = WorkerLost(f"worker {number} stopped: {cause}")
                return AmcError(cause) if status == BAD_INPUT and file.exists() else lost
    return None


@contextmanager
def _local_group(folder: str, number: int, count: int, gpus: int, threads: int) -> Iterator[None]:
    """The processes meet through a file, and listen only on the loopback interface."""
    from unittest.mock import patch

    import torch

    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK)
    store = torch.distributed.FileStore(str(Path(folder, "store")), count)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        stack.enter_context(patch.dict(os.environ, interfaces))
        stack.enter_context(_process_group(bool(gpus), store=store, rank=number, world_size=count))
        yield stack.enter_context(within(Group(number, count, number)))


@contextmanager
def _process_group(on_gpus: bool, **options: Any) -> Iterator[None]:
    import torch.distributed as dist

    hook, nccl = sys.excepthook, on_gpus and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=PATIENCE, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook  # torch has put the rank before every line of a traceback
