"""Run jobs on Ray actors, and again on another if one dies.

A worker holds nothing but a cache of parcels, which it can fetch again, so any worker can do any
job at any time.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any
from weakref import WeakSet

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from amc.cluster.session import Crew
from amc.cluster.shipping import pack, unpack
from amc.errors import AmcError, first_line
from amc.model.device import working
from amc.progress import Progress

ATTEMPTS = 4
START_SECONDS = 300
"""How long to wait while no worker at all is up. A cluster may have to boot a machine."""


@dataclass(frozen=True, eq=False)
class Parcel:
    """An object that travels to each worker once. They drop it some time after this is gone."""

    ref: Any


@dataclass(eq=False)
class Job:
    """`function(*parcels)`, which must not depend on earlier jobs."""

    function: Callable[..., Any]
    parcels: Sequence[Parcel]
    deaths: int = 0
    result: bytes | None = None


class Worker:
    def __init__(self, crew: Crew, path: list[str]) -> None:
        # For the user's imports inside functions, where this machine has those folders.
        sys.path += [folder for folder in path if folder not in sys.path]
        torch.set_num_threads(crew.threads)
        self.device, self.state = crew.device, ExitStack()
        self.state.enter_context(working(0, crew.device))
        self.cache: dict[str, Any] = {}

    def ready(self) -> None:
        pass

    def run(self, function: Callable[..., Any], refs: list[Any], alive: set[str]) -> bytes:
        self.cache = {key: value for key, value in self.cache.items() if key in alive}
        for ref in refs:
            if ref.hex() not in self.cache:
                self.cache[ref.hex()] = unpack(ray.get(ref), self.device)
        return pack(function(*(self.cache[ref.hex()] for ref in refs)))


class Pool:
    def __init__(self, crew: Crew, progress: Progress) -> None:
        self.crew, self.progress, self.closed = crew, progress, False
        self._parcels: WeakSet[Parcel] = WeakSet()
        self._waiting: deque[Job] = deque()
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Job | None]] = {}
        """By the answer to come: the worker and its job, or None while it starts."""
        self._failed_starts = 0
        for _ in range(crew.count):
            self._start()

    def send(self, obj: Any) -> Parcel:
        parcel = Parcel(ray.put(pack(obj)))
        self._parcels.add(parcel)
        return parcel

    def map(self, jobs: Iterable[Job], device: torch.device) -> Iterator[Any]:
        """The results in order. `jobs` is read ahead by a fixed count, whatever the timing."""
        jobs, window = iter(jobs), deque[Job]()
        while True:
            for job in islice(jobs, 2 * self.crew.count - len(window)):
                window.append(job)
                self._waiting.append(job)
                self._advance(timeout=0)
            if not window:
                return
            yield unpack(self._wait_for(window.popleft()), device)

    def close(self) -> None:
        self.closed = True
        for worker in (*self._idle, *(worker for worker, _ in self._busy.values())):
            ray.kill(worker)

    def _start(self) -> None:
        needs = {"num_gpus": 1} if self.crew.device == "cuda" else {"num_cpus": self.crew.threads}
        kind: Any = ray.remote(Worker)
        worker = kind.options(**{"num_cpus": 0} | needs).remote(self.crew, sys.path)
        self._busy[worker.ready.remote()] = worker, None

    def _wait_for(self, job: Job) -> bytes:
        last_seen = time.monotonic()
        while job.result is None:
            self._advance(timeout=1)
            if self._idle or any(job for _, job in self._busy.values()):
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > START_SECONDS:
                raise AmcError(f"the cluster had no room for a worker in {START_SECONDS} seconds")
        return job.result

    def _advance(self, timeout: float) -> None:
        """Take the answers that have come, and give each idle worker a job."""
        self._dispatch()
        while answers := ray.wait(list(self._busy), timeout=timeout)[0]:
            self._receive(answers[0])
            self._dispatch()
            timeout = 0

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            worker, job = self._idle.pop(), self._waiting.popleft()
            # In a list, so that Ray does not fetch them for a worker that has them.
            refs, alive = [p.ref for p in job.parcels], {p.ref.hex() for p in self._parcels}
            self._busy[worker.run.remote(job.function, refs, alive)] = worker, job

    def _receive(self, answer: Any) -> None:
        worker, job = self._busy.pop(answer)
        self._idle.append(worker)
        try:
            result = ray.get(answer)
        except RayTaskError as error:
            if isinstance(error.cause, AmcError):
                raise error.cause from None
            cause = f"{type(error.cause).__name__}: {first_line(error.cause)}"
            raise AmcError(f"a worker failed: {cause}") from error
        except RayError as error:  # it died, or its machine did, perhaps with the answer on it
            ray.kill(self._idle.pop())
            self._replace(job, error)
        else:
            if job is None:
                self._failed_starts = 0
            else:
                job.result = result

    def _replace(self, job: Job | None, error: RayError) -> None:
        if job is None:
            self._failed_starts += 1
            if self._failed_starts >= ATTEMPTS * self.crew.count:
                cause = str(error).strip().rpartition("\n")[2]
                raise AmcError(f"the workers do not start: {cause}") from error
        else:
            job.deaths += 1
            # Idle workers that died together are found one at a time, all by the same job.
            if job.deaths >= ATTEMPTS + self.crew.count:
                raise AmcError(f"every worker dies of one job: {first_line(error)}") from error
            self._waiting.appendleft(job)
            self.progress.note("a worker was lost; another takes over its work")
        self._start()
