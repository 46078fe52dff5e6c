"""Where a run goes, and writing it there whole or not at all."""

import itertools
import os
import tempfile
from collections.abc import Iterator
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
        existing = next(folder for folder in (target, *target.parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".amc-", dir=existing) as rehearsal:
            (rehearsal / target.relative_to(existing)).mkdir(parents=True, exist_ok=True)


def best_so_far(run: Path) -> Path | None:
    """The folder of the model that Ctrl-C last left in an unfinished run."""
    found = (run / UNFINISHED).glob("best-[0-9]*")
    return max(found, key=lambda path: (len(path.name), path.name), default=None)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A temporary folder that becomes `path` if the block succeeds.

    An empty folder that exists may be a mount point or someone's working directory, and cannot be
    replaced. Files are moved into it instead.
    """
    with writing(path):
        _refuse_taken(path)
        target = Path(os.path.realpath(path))
        inside = target.exists()
        home = target if inside else target.parent
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".amc-", dir=home) as temporary:
            stage = Path(temporary, "run")  # unlike its parent, it gets the usual permissions
            stage.mkdir()
            yield stage
            for file in filter(Path.is_file, stage.iterdir()):
                _flush(file)
            if not inside:
                stage.rename(target)  # fails if another run has got there first
            elif [entry.name for entry in target.iterdir()] != [stage.parent.name]:
                raise AmcError(f"cannot save to {path}: something else is writing there")
            else:
                move_into(stage, target)


def move_into(source: Path, target: Path) -> None:
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == MANIFEST):
        entry.replace(target / entry.name)


def replace_file(path: Path, content: bytes) -> None:
    """After any crash, `path` holds either what it did or all of `content`."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.write_bytes(content)
            _flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _taken(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def _refuse_taken(path: Path) -> None:
    if _taken(path):
        raise AmcError(f"{path} already exists and is never overwritten: choose a new folder")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AmcError(f"cannot save to {path}: {error.strerror}") from error
