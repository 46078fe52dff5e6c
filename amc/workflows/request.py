"""What a verb is asked to do, and carrying that out on one process or several.

Importing this needs no PyTorch, so a command claims its folder in its first moments.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

from amc import parallel
from amc.errors import AmcError
from amc.progress import Progress
from amc.settings import CompressSettings, Settings, Tuning, names_code
from amc.storage.files import MANIFEST
from amc.storage.run import Run
from amc.workflows.workers import join_launcher, join_workers, launched_rank, start_workers

S = TypeVar("S", Settings, Tuning, CompressSettings)
T = TypeVar("T")

PATHS = ("run", "weights", "data", "test_data")
FREE = ("workers", "tensorboard", "timings")
"""These settings may change on resuming."""
AGAIN = {"again": True}
"""A request holds this in place of a Python object."""


@dataclass(frozen=True)
class Inputs:
    """The model and the data. On resuming they may be given anew, and are compared by content."""

    run: str | Path | None = None
    model: Any = None
    weights: str | Path | None = None
    data: Any = None
    test_data: Any = None
    input_size: int | Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


@dataclass(frozen=True)
class Request(Generic[S]):
    inputs: Inputs
    settings: S
    run: Run
    launched: bool
    """Whether this process is one of those of a launcher, such as torchrun."""

    def perform(
        self, verb: Callable[[Inputs, S, Run], T], progress: Progress | None = None
    ) -> T | None:
        """Call `verb` in every process. Only the leader gets its result."""
        settings, run = self.settings, self.run
        if progress is not None:
            run.progress.progress = progress
        with ExitStack() as stack:
            if self.launched:
                stack.enter_context(join_launcher())
            elif settings.workers and settings.workers > 1:
                work = partial(_work, verb, _sendable(self.inputs), settings, None)
                stack.enter_context(join_workers(work, settings.device))
            result = _work(verb, self.inputs, settings, run if parallel.rank() == 0 else None)
            return result if parallel.rank() == 0 else None


@contextmanager
def open_request(
    kind: type[S],
    given: Mapping[str, Any],
    out: str | Path | None = None,
    resume: str | Path | None = None,
    default_folder: bool = False,
) -> Iterator[Request[S]]:
    """`given` has the inputs and settings that the caller named. A resumed run knows the rest."""
    if out is not None and resume is not None:
        raise AmcError("a resumed run stays in its folder: leave out --out")
    names = [field.name for field in fields(Inputs)]
    inputs = Inputs(**{name: given.get(name) for name in names})
    named = {name: value for name, value in given.items() if name not in names}
    rank = None if named.get("workers") == 1 else launched_rank()
    with Run() as run:
        if resume is not None:
            run.reopen(folder := Path(resume).expanduser(), leads=not rank)
            inputs, settings = _merge(kind, inputs, named, run.request, folder)
        else:
            settings = kind(**named)
            stored = {name: _storable(name, value) for name, value in vars(inputs).items()}
            run.request = {"verb": kind.VERB, "inputs": stored, "settings": asdict(settings)}
            run.beside = default_folder and not rank and out is None
            if out is not None and not rank:
                run.claim(Path(out).expanduser())
        with start_workers((rank is None and settings.workers) or 1):
            yield Request(inputs, settings, run, rank is not None)


def refusal(folder: Path | None, what: str, before: Any, now: Any) -> AmcError:
    """The error for a run that is resumed with something changed."""
    if isinstance(before, dict) and isinstance(now, dict):
        key = next(key for key in before | now if before.get(key) != now.get(key))
        return refusal(folder, f"{what} ({key})", before.get(key), now.get(key))
    before, now = ("none" if value is None else value for value in (before, now))
    return AmcError(f"cannot resume {folder} with other {what}: {before} then, {now} now")


class _Mute(Progress):
    def note(self, text: str) -> None:
        """The leader speaks for all."""


def _work(verb: Callable[[Inputs, S, Run], T], inputs: Inputs, settings: S, run: Run | None) -> T:
    from amc.model.device import working

    run = run or Run(_Mute())
    if limit := getattr(settings, "time_limit", None):
        run.deadline = run.progress.start + limit
    with working(settings.seed, parallel.own_device(settings.device)):
        result = verb(inputs, settings, run)
    for note in chain(*parallel.gather(run.progress.notes)[1:]):
        if note not in run.progress.notes:  # such as that of a bad image in another's share
            run.progress.note(note)
    return result


def _sendable(inputs: Inputs) -> Inputs:
    """A compiled or parametrized module cannot be pickled, but the copy that is pruned can."""
    from torch import nn

    from amc.envs.adapters import resolve

    plain = isinstance(inputs.model, nn.Module) and not (inputs.weights or inputs.run)
    return replace(inputs, model=resolve(inputs.model).build()) if plain else inputs


def _merge(
    kind: type[S], inputs: Inputs, named: dict[str, Any], stored: dict[str, Any], folder: Path
) -> tuple[Inputs, S]:
    if (verb := stored.get("verb")) != kind.VERB:
        raise AmcError(f"this run was started by amc {verb}, which must also resume it")
    try:
        before, earlier = kind(**stored["settings"]), Inputs(**stored["inputs"])
    except (KeyError, TypeError) as error:
        raise AmcError(f"the request in {folder} is damaged: {error!r}") from error
    settings = replace(before, **named)
    for name, value in asdict(before).items():
        if name not in FREE and value != getattr(settings, name):
            raise refusal(folder, f"--{name.replace('_', '-')}", value, named.get(name))
    missing = {name: x for name, x in vars(earlier).items() if getattr(inputs, name) is None}
    for name, value in missing.items():
        if value == AGAIN or (name == "model" and names_code(value)):  # only the caller names code
            flag = name.replace("_", "-")
            raise AmcError(f"to resume, give your {name} again: --{flag}, or in Python")
    return replace(inputs, **missing), settings


def _storable(name: str, value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        path = Path(value)
        is_run = len(path.parts) > 1 and os.path.lexists(path / MANIFEST)
        return str(path.expanduser().absolute()) if name in PATHS or is_run else str(value)
    return AGAIN if name in (*PATHS, "model") and value is not None else value
