"""The commands that a run suggests to its user. Nothing here imports PyTorch."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from amc.cli.arguments import Finetune, Train
from amc.cli.parsing import option_values
from amc.errors import command_line
from amc.settings import names_code
from amc.storage.files import UNFINISHED, best_so_far
from amc.workflows.request import PATHS, Request


def command_of(args: Train | Finetune, request: Request[Any]) -> str:
    """The command line that gives this run, less its folder, which can be used only once."""
    words, values = ["amc", request.settings.VERB], vars(request.inputs) | vars(request.settings)
    for name, default in option_values(type(args)).items():
        flag, value = name.replace("_", "-"), values.get(name)
        if value is None or value == default:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        value = _relative(value) if args.resume and name in PATHS else value
        words += [f"--{flag}"] * (name != "run")
        words += map(str, value if isinstance(value, tuple | list) else [value])
    return command_line(*words)


def next_steps(request: Request[Any]) -> list[str]:
    """What an interrupted run has left, and how to go on."""
    if request.run.folder is None or not (request.run.folder / UNFINISHED).exists():
        return []
    lines = (
        [f"The best model so far opens as {request.run.folder}."]
        if best_so_far(request.run.folder)
        else []
    )
    words = [request.settings.VERB, "--resume", str(request.run.folder), *own_model(request)]
    return [*lines, f"To go on: {typed(*words)}"]


def own_model(request: Request[Any]) -> list[str]:
    """A run never imports the file that it names, so each later command must name it."""
    model = request.inputs.model
    return ["--model", model] if names_code(model) else []


def typed(*words: str) -> str:
    """A command for this installation, whose environment `make demo` does not activate."""
    python, script = Path(sys.executable), shutil.which("amc")
    if script and Path(script).parent == python.parent:
        return command_line("amc", *words)
    if Path.cwd() in python.parents[1:]:
        python = python.relative_to(Path.cwd())
    return command_line(python, "-m", "amc", *words)


def _relative(path: str | Path) -> str:
    try:
        return os.path.relpath(path)
    except ValueError:  # on Windows, no relative path leads to another drive
        return str(path)
