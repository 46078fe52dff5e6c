"""A run at work: its locked folder, the steps that it has finished, and its deadline.

Importing this needs no PyTorch, so a command can be resumed from its first moments on.
"""

import errno
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from amc import parallel
from amc.errors import AmcError, WorkerLost, command_line
from amc.progress import SILENT, Progress, Stopwatch
from amc.storage.files import (
    DEFAULT_PARENT,
    MANIFEST,
    UNFINISHED,
    best_so_far,
    check_writable,
    free_path,
    move_into,
    replace_file,
    staged,
    writing,
)

T = TypeVar("T")
Saver = Callable[[Path], object]

VERSION = 1
REQUEST, LOCK = "request.json", "amc.lock"
QUICK = ("inputs", "architecture", "timings", "plan", "batch")
"""These steps are no reason to keep a run that has failed."""
INTERVAL, MAX_OVERHEAD = 10.0, 0.02
"""A phase in progress is saved this many seconds apart, or so that saving takes this share."""
ASKED_EVERY = 8


class Finished(AmcError):
    """There is nothing to resume."""


class Run:
    """Without a folder it keeps nothing. Of several processes, only the leader has the folder.

    Attributes:
        request: what was asked, as `request.json` holds it.
        beside: whether the folder has a default name, so that further models go beside it.
        deadline: the `time.monotonic` by which the search and the training must have ended.
    """

    def __init__(self, progress: Progress = SILENT) -> None:
        self.progress, self.deadline = Stopwatch(progress), math.inf
        self.request: dict[str, Any] = {}
        self.folder: Path | None = None
        self.beside = self.resumed = self._advanced = False
        self._next_save = self.progress.start + INTERVAL
        self._asked = count()
        self._made: list[Path] = []
        self._lock: FileLock | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """A run that has failed before any slow step leaves nothing behind."""
        if self._lock is None or self.folder is None:
            return
        work, cause = self.folder / UNFINISHED, getattr(error and error.__cause__, "errno", None)
        full = cause in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        goes_on = (full or isinstance(error, WorkerLost)) and (work / REQUEST).exists()
        has_work = any(step.stem not in QUICK for step in work.glob("*.safetensors"))
        if isinstance(error, Exception) and not (goes_on or self.resumed or has_work):
            (work / REQUEST).unlink(missing_ok=True)
        self._lock.release()
        if not (work / REQUEST).exists():
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):  # they stay unless they are empty
                for folder in self._made:
                    folder.rmdir()
        if goes_on:
            resume = command_line("--resume", self.folder)
            raise AmcError(f"{error}; {'make room, then ' * full}go on with {resume}") from error

    def seconds_left(self) -> float:
        """By the leader's clock."""
        left = self.deadline - time.monotonic()
        return left if left == math.inf else parallel.broadcast(left)

    def cached(self, name: str, compute: Callable[[], T]) -> T:
        """The step's value, which all processes compute together if there is none."""
        if (value := self.get(name)) is None:
            self.put(name, value := compute())
        return value

    def get(self, name: str) -> Any:
        from amc.storage.steps import read_step

        path = self.folder and self.folder / UNFINISHED / f"{name}.safetensors"
        return parallel.broadcast(read_step(path) if path and path.exists() else None)

    def numbers(self, prefix: str) -> list[int]:
        """The number that follows `prefix` in each such step's name, the oldest step first."""
        files = (self.folder / UNFINISHED).glob(f"{prefix}*.safetensors") if self.folder else ()
        names = [file.stem.removeprefix(prefix) for file in sorted(files, key=os.path.getmtime)]
        return parallel.broadcast([int(name.partition("_")[0]) for name in names])

    def put(self, name: str, value: Any) -> None:
        from amc.storage.steps import write_step

        if self.folder is not None:
            start = time.monotonic()
            write_step(self.folder / UNFINISHED / f"{name}.safetensors", value)
            self._advanced = True
            self._next_save = start + max(INTERVAL, (time.monotonic() - start) / MAX_OVERHEAD)

    def due(self) -> bool:
        """Whether a phase should save how far it is. Several processes agree on it, but only now
        and then, since that makes them wait for each other."""
        if next(self._asked) % ASKED_EVERY and parallel.size() > 1:
            return False
        return parallel.broadcast(self.folder is not None and time.monotonic() >= self._next_save)

    @contextmanager
    def on_interrupt(self, best: Callable[[], Saver | None]) -> Iterator[None]:
        """On Ctrl-C, leave the best model so far: `best` gives what writes it, if there is one."""
        try:
            yield
        except KeyboardInterrupt:
            last = self.folder and best_so_far(self.folder)
            # A resumed run that is still catching up has less to offer than it left before.
            with parallel.alone():
                if self.folder and (self._advanced or not last) and (write := best()):
                    number = int(last.name.removeprefix("best-")) + 1 if last else 1
                    with staged(self.folder / UNFINISHED / f"best-{number}") as folder:
                        write(folder)
            raise

    def claim(self, folder: Path) -> None:
        """Take a new or empty folder, and write the request there."""
        work = folder / UNFINISHED
        with writing(folder):
            if (work / REQUEST).exists():
                _acquire(folder).release()
                raise AmcError(
                    f"{folder} holds an unfinished run: --resume it, or choose a new folder"
                )
            if not (_is_ours(work) and list(folder.iterdir()) == [work]):
                check_writable(folder)
            self._made = [path for path in (folder, *folder.parents) if not path.exists()]
            work.mkdir(parents=True, exist_ok=True)
            self._lock, self.folder = _acquire(folder), folder
            for stale in work.glob("*.safetensors"):  # of a start that failed
                stale.unlink()
        stored = {"version": VERSION, **self.request, "beside": self.beside}
        replace_file(work / REQUEST, json.dumps(stored, indent=1, default=_plain).encode())

    def claim_default(self, name: str) -> None:
        """If a folder is still wanted, take `checkpoints/<name>`, or the next free number."""
        while self.beside and self.folder is None:
            try:
                self.claim(path := free_path(DEFAULT_PARENT / name))
            except AmcError:
                if self._lock is not None or free_path(path) == path:
                    raise

    def reopen(self, folder: Path, leads: bool) -> None:
        """Read the request of an unfinished run. The leader also takes its folder."""
        work, self.resumed = folder / UNFINISHED, True
        with writing(folder):
            if leads and _is_ours(work):
                self._lock, self.folder = _acquire(folder), folder
            if (work / REQUEST).exists() and not (work / "saved/complete").exists():
                self.request = _read_request(work / REQUEST)
                self.beside = leads and bool(self.request.get("beside"))
                return
            if (work / REQUEST).exists():
                if leads:
                    _move_saved(folder)
            elif not any(map(Path.exists, (folder / MANIFEST, *folder.glob(f"*/{MANIFEST}")))):
                raise AmcError(f"there is no run to resume at {folder}")
        raise Finished(f"{folder} is finished: there is nothing to resume")

    def publish(self, savers: Mapping[str, Saver], name: str) -> list[Path]:
        """Save a model for each budget's label, and end the run. `name` is the model's."""
        assert self.folder is not None
        stage = self.folder / UNFINISHED / "saved"
        shutil.rmtree(stage, ignore_errors=True)
        places = [f"beside/{name}-{x}" if self.beside else f"here/{x}" for x in savers]
        if self.beside or len(savers) == 1:
            places[0] = "here"
        for place, save in zip(places, savers.values(), strict=True):
            save(stage / place)
        replace_file(stage / "complete", b"")
        beside = _move_saved(self.folder)
        here = [self.folder / Path(x).relative_to("here") for x in places if x.startswith("here")]
        return here + [beside[Path(x).name] for x in places[len(here) :]]


def _move_saved(folder: Path) -> dict[str, Path]:
    """Whatever breaks this off, it can be called again."""
    work, moved = folder / UNFINISHED, {}
    with writing(folder):
        for run in list((work / "saved/beside").glob("*")):
            parent = folder.parent if folder.name else Path(os.pardir)
            moved[run.name] = run.rename(free_path(parent / run.name))
        move_into(work / "saved/here", folder)
        (work / REQUEST).unlink()
    return moved


def _is_ours(work: Path) -> bool:
    """A folder of the user's own may have the same name, and must not be cleared."""
    marked = (work / REQUEST).exists() or (work / LOCK).exists()
    return marked or (work.is_dir() and not any(work.iterdir()))


def _acquire(folder: Path) -> FileLock:
    """The system lets go of the lock when the process dies."""
    lock = FileLock(folder / UNFINISHED / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise AmcError(f"another process is writing {folder}") from None
    return lock


def _read_request(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise AmcError(f"{path} is damaged: {error!r}") from error
    if version > VERSION:
        raise AmcError(f"{path} has format version {version}, newer than this AMC reads: upgrade")
    return stored


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
