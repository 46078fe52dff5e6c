"""Each command: call the library, print what it found, and say what to type next."""

import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from amc.artifacts.folder import DEFAULT_PARENT, check_writable, free_path
from amc.cli.arguments import Command, Eval, Inspect, Train
from amc.cli.bars import Bars
from amc.cli.tables import print_figures, print_inspection, print_summary
from amc.envs.adapters import resolve
from amc.inspection import architecture, inspect
from amc.runs import evaluate


def execute(command: Command) -> None:
    # Names and paths are the user's text, in which brackets and colons mean nothing.
    console = Console(markup=False, emoji=False, highlight=False)
    match command:
        case Train():
            _train(command, console)
        case Inspect():
            adapter = architecture(command.model, command.weights, asdict(command.images))
            print_inspection(console, inspect(adapter, command.data))
        case Eval():
            _eval(command, console)


def _train(args: Train, console: Console) -> None:
    out = args.out and args.out.expanduser()
    check_writable(out or free_path(DEFAULT_PARENT / "run"))
    adapter = resolve(args.model, args.weights, **asdict(args.images))
    from amc.pipeline import run  # the other commands need not wait for stable-baselines3

    with Bars(console) as progress:
        result = run(adapter, args.data, args.test_data, args.settings, progress)
    # Should `out` have been taken in the meantime, a numbered name saves the work.
    saved = result.save(out and free_path(out))

    print_summary(console, result.summary)
    own_class = ".py:" in args.model
    model = ", model=<your unpruned model>" if own_class else ""
    console.print(f"\nSaved. In Python: amc.load({str(saved)!r}{model})", soft_wrap=True)

    words = [*_program(), "eval", str(saved)]
    if args.test_data or args.data or "synthetic" in result.summary.counts:
        words += ["--data", str(args.test_data or "path/to/test-images")]
    words += ["--model", args.model] if own_class else []
    words += ["--weights", str(args.weights)] if args.weights else []
    console.print(f"Next: {shlex.join(words)}", soft_wrap=True)


def _eval(args: Eval, console: Console) -> None:
    with Bars(console) as progress:
        found = evaluate(args.run, args.data, args.model, args.weights, args.device, progress)
    print_figures(console, found.models, found.metric)
    unscored = found.models["pruned"].score is None
    lack = f" They have no labels that give {found.metric}." if unscored else ""
    console.print(f"Measured on {found.samples:,} samples.{lack}")


def _program() -> list[str]:
    """How to call this installation, whose environment `make demo` does not activate."""
    python = Path(sys.executable)
    script = shutil.which("amc")
    if script and Path(script).parent == python.parent:
        return ["amc"]
    if Path.cwd() in python.parents[1:]:
        python = python.relative_to(Path.cwd())
    return [str(python), "-m", "amc"]
