"""A run's folder while the run works: locked, resumable, and filled in one step at the end.

Importing this needs no PyTorch, so a command can be resumed from its first moments on.
"""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from filelock import FileLock, Timeout

from amc.errors import AmcError, command_line
from amc.settings import Settings, Tuning, names_code
from amc.storage.files import (
    DEFAULT_PARENT,
    MANIFEST,
    UNFINISHED,
    check_writable,
    free_path,
    move_into,
    replace_file,
    writing,
)
from amc.storage.journal import NO_JOURNAL, Journal

S = TypeVar("S", Settings, Tuning)
Saver = Callable[[Path], object]

VERSION = 1
REQUEST, LOCK = "request.json", "amc.lock"
PATHS = ("run", "weights", "data", "test_data")
INPUTS = (*PATHS, "model", "input_size", "mean", "std")
"""These may be given anew on resuming, since they are compared by their content."""
FREE = ("workers", "tensorboard", "timings")
"""Settings that may change: they do not change the result, or were read and kept."""
QUICK = ("inputs", "architecture", "timings", "plan", "batch")
"""Entries of the journal that are no reason to keep a run that has failed."""


class Finished(AmcError):
    """There is nothing to resume."""


class Job(Generic[S]):
    """`given` is the inputs and settings that the caller named. A resumed run knows the rest.

    A job that is not the `leader` of its team only reads.
    """

    def __init__(
        self,
        kind: type[S],
        given: Mapping[str, Any],
        out: str | Path | None = None,
        resume: str | Path | None = None,
        leader: bool = True,
    ) -> None:
        if out is not None and resume is not None:
            raise AmcError("a resumed run stays in its folder: leave out --out")
        self.start, self.leader = time.monotonic(), leader
        self.inputs: dict[str, Any] = {name: given.get(name) for name in INPUTS}
        self.folder: Path | None = None
        self.journal = NO_JOURNAL
        self.beside = False
        """Whether further models go beside the folder, not into it."""
        self._kind: type[S] = kind
        self._named = {name: value for name, value in given.items() if name not in INPUTS}
        self._out, self._resume = (path and Path(path).expanduser() for path in (out, resume))
        self._made: list[Path] = []
        self._lock: FileLock | None = None

    def __enter__(self) -> Self:
        try:
            if self._resume:
                self._reopen(self._resume)
            else:
                self.settings: S = self._kind(**self._named)
                if self._out and self.leader:
                    self._claim(self._out)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._lock is None or self.folder is None:
            return
        work, cause = self.folder / UNFINISHED, getattr(error and error.__cause__, "errno", None)
        full = cause in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and (work / REQUEST).exists()
        if isinstance(error, Exception) and not (full or self._resume or self._has_work()):
            (work / REQUEST).unlink(missing_ok=True)
        self._lock.release()
        if not (work / REQUEST).exists():
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):  # they stay unless they are empty
                for folder in self._made:
                    folder.rmdir()
        if full:
            resume = command_line("--resume", self.folder)
            raise AmcError(f"{error}; make room, then go on with {resume}") from error

    def claim_default(self, name: str) -> None:
        """Without a folder so far, take `checkpoints/<name>`, or the next free number."""
        while self.folder is None and self.leader:
            self.beside = True
            try:
                self._claim(path := free_path(DEFAULT_PARENT / name))
            except AmcError:
                if self._lock is not None or free_path(path) == path:
                    raise

    def check(self, entry: str, fingerprints: Callable[[], Mapping[str, Any]]) -> None:
        """Note what the inputs are or, on resuming, raise unless they are what they were."""
        if self.journal.folder is not None:
            found = json.loads(json.dumps(fingerprints()))
            for name, before in self.journal.keep(entry, lambda: found).items():
                now = found.get(name)
                if name == "architecture" and "calls" in now and "operators" in before:
                    before = now | {"groups": before["groups"]}  # see `ChannelGraph.is_plain`
                if now != before:
                    raise self._refusal(name, before, now)

    def publish(self, savers: Mapping[str, Saver], name: str) -> list[Path]:
        """Save a run for each budget's label, and end the job. `name` is the model's."""
        assert self.folder is not None
        stage = self.folder / UNFINISHED / "saved"
        shutil.rmtree(stage, ignore_errors=True)
        places = [f"beside/{name}-{x}" if self.beside else f"here/{x}" for x in savers]
        if self.beside or len(savers) == 1:
            places[0] = "here"
        for place, save in zip(places, savers.values(), strict=True):
            save(stage / place)
        replace_file(stage / "complete", b"")
        beside = self._move_saved()
        here = [self.folder / Path(x).relative_to("here") for x in places if x.startswith("here")]
        return here + [beside[Path(x).name] for x in places[len(here) :]]

    def _move_saved(self) -> dict[str, Path]:
        """Whatever breaks this off, it can be called again."""
        assert self.folder is not None
        work, moved = self.folder / UNFINISHED, {}
        with writing(self.folder):
            for run in list((work / "saved/beside").glob("*")):
                parent = self.folder.parent if self.folder.name else Path(os.pardir)
                moved[run.name] = run.rename(free_path(parent / run.name))
            move_into(work / "saved/here", self.folder)
            (work / REQUEST).unlink()
        return moved

    def _claim(self, folder: Path) -> None:
        work = folder / UNFINISHED
        with writing(folder):
            self._refuse_unfinished(folder)
            if not (_is_ours(work) and list(folder.iterdir()) == [work]):
                check_writable(folder)
            self._made = [path for path in (folder, *folder.parents) if not path.exists()]
            work.mkdir(parents=True, exist_ok=True)
            self._hold(folder)
            for stale in work.glob("*.safetensors"):  # of a start that failed
                stale.unlink()
        inputs = {name: _storable(name, value) for name, value in self.inputs.items()}
        stored = {"version": VERSION, "verb": self._kind.VERB, "beside": self.beside}
        stored |= {"inputs": inputs, "settings": asdict(self.settings)}
        replace_file(work / REQUEST, json.dumps(stored, indent=1, default=_plain).encode())

    def _refuse_unfinished(self, folder: Path) -> None:
        if (folder / UNFINISHED / REQUEST).exists():
            _acquire(folder).release()
            raise AmcError(f"{folder} holds an unfinished run: --resume it, or choose a new folder")

    def _hold(self, folder: Path) -> None:
        self._lock, self.folder = _acquire(folder), folder
        self.journal = Journal(folder / UNFINISHED)

    def _reopen(self, folder: Path) -> None:
        work = folder / UNFINISHED
        with writing(folder):
            if self.leader and _is_ours(work):
                self._hold(folder)
            if (work / REQUEST).exists() and (work / "saved/complete").exists():
                if self.leader:
                    self._move_saved()
            elif (work / REQUEST).exists():
                return self._merge(*_read_request(work / REQUEST, self._kind))
            elif not any(map(Path.exists, (folder / MANIFEST, *folder.glob(f"*/{MANIFEST}")))):
                raise AmcError(f"there is no run to resume at {folder}")
        raise Finished(f"{folder} is finished: there is nothing to resume")

    def _merge(self, before: S, inputs: dict[str, Any], beside: bool) -> None:
        self.beside, self.settings = beside, self._kind(**asdict(before) | self._named)
        for name, value in asdict(before).items():
            if name not in FREE and value != getattr(self.settings, name):
                raise self._refusal(f"--{name.replace('_', '-')}", value, self._named.get(name))
        for name, value in inputs.items():
            if self.inputs.get(name) is None:
                # Only the caller may name a file of code.
                if value == {"again": True} or (name == "model" and names_code(value)):
                    flag = name.replace("_", "-")
                    raise AmcError(f"to resume, give your {name} again: --{flag}, or in Python")
                self.inputs[name] = value

    def _refusal(self, what: str, before: Any, now: Any) -> AmcError:
        if isinstance(before, dict) and isinstance(now, dict):
            key = next(key for key in before | now if before.get(key) != now.get(key))
            return self._refusal(f"{what} ({key})", before.get(key), now.get(key))
        before, now = ("none" if value is None else value for value in (before, now))
        return AmcError(f"cannot resume {self._resume} with other {what}: {before} then, {now} now")

    def _has_work(self) -> bool:
        assert self.folder is not None
        entries = (self.folder / UNFINISHED).glob("*.safetensors")
        return any(entry.stem not in QUICK for entry in entries)


def _is_ours(work: Path) -> bool:
    """A folder of the user's own may have the same name, and must not be cleared."""
    marked = (work / REQUEST).exists() or (work / LOCK).exists()
    return marked or (work.is_dir() and not any(work.iterdir()))


def _acquire(folder: Path) -> FileLock:
    """The system lets go of it when the process dies."""
    lock = FileLock(folder / UNFINISHED / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise AmcError(f"another process is writing {folder}") from None
    return lock


def _read_request(path: Path, kind: type[S]) -> tuple[S, dict[str, Any], bool]:
    try:
        stored = json.loads(path.read_bytes())
        if (version := int(stored["version"])) > VERSION:
            raise AmcError(
                f"{path} has format version {version}, newer than this AMC reads: upgrade"
            )
        if (verb := stored["verb"]) != kind.VERB:
            raise AmcError(f"this run was started by amc {verb}, which must also resume it")
        return kind(**stored["settings"]), dict(stored["inputs"]), bool(stored["beside"])
    except AmcError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise AmcError(f"{path} is damaged: {error!r}") from error


def _storable(name: str, value: Any) -> Any:
    is_path = isinstance(value, str | os.PathLike)
    if is_path and (name in PATHS or (name == "model" and _is_run(value))):
        return str(Path(value).expanduser().absolute())
    is_object = name in (*PATHS, "model") and not isinstance(value, str | None)
    return {"again": True} if is_object else value


def _is_run(model: str | os.PathLike[str]) -> bool:
    return len(Path(model).parts) > 1 and os.path.lexists(Path(model, MANIFEST))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
