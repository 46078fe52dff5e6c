"""Where files go, and writing them there whole or not at all."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from amc.errors import AmcError

DEFAULT_PARENT = Path("checkpoints")
MANIFEST = "manifest.json"
"""A run folder counts as whole once it has this file, which therefore comes last."""
UNFINISHED = "unfinished"
"""The subfolder that holds a run's work until the run is saved."""


def free_path(path: Path, suffix: str = "") -> Path:
    """The first free one of `path`, `path-2`, `path-3` and so on, each with `suffix`."""
    paths = (Path(f"{path}{f'-{n}' * (n > 1)}{suffix}") for n in itertools.count(1))
    taken = os.path.lexists if suffix else _taken  # an empty folder will not do for a file
    with writing(path):
        return next(free for free in paths if not taken(free))


def check_writable(path: Path) -> None:
    """Raise unless a run can be saved as `path`, by rehearsing it. Nothing is left behind."""
    with writing(path):
        _refuse_taken(path)
        target = Path(os.path.realpath(path))
        with _temporary_folder(target) as rehearsal:
            (rehearsal / target.relative_to(rehearsal.parent)).mkdir(parents=True, exist_ok=True)


def best_so_far(run: Path) -> Path | None:
    """The folder of the model that Ctrl-C last left in an unfinished run."""
    found = (run / UNFINISHED).glob("best-[0-9]*")
    return max(found, key=lambda path: (len(path.name), path.name), default=None)


@contextmanager
def atomic(folder: Path, commit: Callable[[Path], object]) -> Iterator[Path]:
    """A temporary folder on the same disk as `folder`, which need not exist yet.

    If the block succeeds, its files are flushed, and `commit` renames them into place.
    """
    with _temporary_folder(folder) as temporary:
        stage = temporary / "stage"  # unlike its parent, it gets the usual permissions
        stage.mkdir()
        yield stage
        for path in filter(Path.is_file, stage.iterdir()):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        commit(stage)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A temporary folder that becomes `path` if the block succeeds.

    An empty folder that exists may be a mount point or someone's working directory, and cannot be
    replaced. Files are moved into it instead.
    """

    def commit(stage: Path) -> None:
        if stage.parent.parent != target:
            target.parent.mkdir(parents=True, exist_ok=True)
            stage.rename(target)  # fails if another run has got there first
        elif list(target.iterdir()) == [stage.parent]:
            move_into(stage, target)
        else:
            raise AmcError(f"cannot save to {path}: something else is writing there")

    with writing(path):
        _refuse_taken(path)
        target = Path(os.path.realpath(path))
        with atomic(target, commit) as stage:
            yield stage


def replace_file(path: Path, content: bytes) -> None:
    """After any crash, `path` holds either what it did or all of `content`."""
    with writing(path), atomic(path.parent, lambda stage: move_into(stage, path.parent)) as stage:
        (stage / path.name).write_bytes(content)


def create_file(path: Path, content: bytes) -> None:
    """Write all of `content` or nothing to a new file, and make its folder if need be."""

    def commit(stage: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)  # fails if another run has got there first
        move_into(stage, path.parent)

    with writing(path), atomic(path.parent, commit) as stage:
        (stage / path.name).write_bytes(content)


def move_into(source: Path, target: Path) -> None:
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == MANIFEST):
        entry.replace(target / entry.name)


@contextmanager
def _temporary_folder(near: Path) -> Iterator[Path]:
    """It is made in `near`, or else in the closest of its parents that exists."""
    home = next(folder for folder in (near, *near.absolute().parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".amc-", dir=home) as temporary:
        yield Path(temporary)


def _taken(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def _refuse_taken(path: Path) -> None:
    if _taken(path):
        raise AmcError(f"{path} already exists and is never overwritten: choose a new folder")


@contextmanager
def writing(path: Path, verb: str = "save") -> Iterator[None]:
    """Report a failure of the file system in one line."""
    try:
        yield
    except OSError as error:
        raise AmcError(f"cannot {verb} to {path}: {error.strerror}") from error
