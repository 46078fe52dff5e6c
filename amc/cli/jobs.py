"""Between command lines and the jobs that can be resumed. Nothing here imports PyTorch."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from amc.cli.arguments import Finetune, Train
from amc.cli.parsing import given, option_values
from amc.errors import command_line
from amc.settings import Settings, Tuning, names_code
from amc.storage.files import UNFINISHED, best_so_far
from amc.storage.run import PATHS, Job


def job_of(args: Train | Finetune) -> Job[Any]:
    options = given(args)
    out, resume = options.pop("out", None), options.pop("resume", None)
    if isinstance(args, Train):
        return Job(Settings, options, out, resume)
    leader = os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK") == "0"
    return Job(Tuning, options, out, resume, leader)


def command_of(args: Train | Finetune, job: Job[Any]) -> str:
    """The command line that gives this run, less its folder, which can be used only once."""
    words, values = ["amc", job.settings.VERB], job.inputs | vars(job.settings)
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


def next_steps(job: Job[Any]) -> list[str]:
    """What an interrupted job has left, and how to go on."""
    if job.folder is None or not (job.folder / UNFINISHED).exists():
        return []
    lines = [f"The best model so far opens as {job.folder}."] if best_so_far(job.folder) else []
    words = [job.settings.VERB, "--resume", str(job.folder), *own_model(job)]
    return [*lines, f"To go on: {typed(*words)}"]


def own_model(job: Job[Any]) -> list[str]:
    """A run never imports the file that it names, so each later command must name it."""
    model = job.inputs["model"]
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
