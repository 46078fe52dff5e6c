"""Each command: call the library, print what it found, and say what to type next."""

import os
import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from amc import wording
from amc.artifacts.folder import DEFAULT_PARENT, check_writable, free_path
from amc.cli.arguments import Command, Eval, Export, Inspect, Probes, Train, as_words
from amc.cli.bars import Bars
from amc.cli.tables import print_curve, print_figures, print_inspection, print_summary
from amc.envs.adapters import resolve
from amc.inspection import architecture, inspect, probes
from amc.latency import Runtime
from amc.result import REPORT
from amc.runs import evaluate, export
from amc.runtime import pick_device


def execute(command: Command) -> None:
    # A notebook's backend may not be installed here, and the report needs none.
    os.environ.pop("MPLBACKEND", None)
    # Names and paths are the user's text, in which brackets and colons mean nothing.
    console = Console(markup=False, emoji=False, highlight=False)
    match command:
        case Train():
            _train(command, console)
        case Inspect():
            _inspect(command, console)
        case Probes():
            _probes(command, console)
        case Eval():
            _eval(command, console)
        case Export():
            _export(command, console)


def _train(args: Train, console: Console) -> None:
    out = args.out and args.out.expanduser()
    check_writable(out or free_path(DEFAULT_PARENT / "run"))
    adapter = resolve(args.model, args.weights, **asdict(args.images))
    from amc.pipeline import run  # the other commands need not wait for stable-baselines3

    with Bars(console) as progress:
        results = run(adapter, args.data, args.test_data, args.settings, progress)
    several, repeat = len(results) > 1, shlex.join(["amc", "train", *as_words(args)])
    # Should `out` have been taken in the meantime, a numbered name saves the work.
    paths = [r.save(out and free_path(out / r.label if several else out), repeat) for r in results]

    own_class = ".py:" in args.model
    model = ", model=<your unpruned model>" if own_class else ""
    for result, saved in zip(results, paths, strict=True):
        print_summary(console, result.summary)
        console.print(f"\nSaved. In Python: amc.load({str(saved)!r}{model})", soft_wrap=True)
        if (saved / REPORT).exists():
            console.print(f"Report: {saved / REPORT}", soft_wrap=True)
    if several:
        print_curve(console, {result.label: result.summary for result in results})

    given = ["--model", args.model] if own_class else []
    words = [*_program(), "export", str(saved), *given]
    words += ["--data", str(args.data)] if args.data and adapter.preprocessing is None else []
    console.print(f"Ship: {shlex.join(words)}", soft_wrap=True)
    words = [*_program(), "eval", str(saved)]
    if args.test_data or args.data or "synthetic" in result.summary.counts:
        words += ["--data", str(args.test_data or "path/to/test-images")]
    words += [*given, "--weights", str(args.weights)] if args.weights else given
    console.print(f"Next: {shlex.join(words)}", soft_wrap=True)


def _inspect(args: Inspect, console: Console) -> None:
    runtime = Runtime(args.runtime, args.threads, args.batch, str(pick_device(args.device)))
    adapter = architecture(args.model, args.weights, asdict(args.images))
    with Bars(console) as progress:
        found = inspect(adapter, args.data, runtime, args.timings, progress)
    print_inspection(console, found)


def _probes(args: Probes, console: Console) -> None:
    runtime, out = Runtime("onnx", args.threads, args.batch), args.out.expanduser()
    check_writable(out)
    adapter = architecture(args.model, args.weights, asdict(args.images))
    with Bars(console) as progress:
        probes(adapter, args.data, runtime, out, progress)
    script = shlex.join(["python", str(out / "time_probes.py")])
    console.print(f"On the device, with onnxruntime and numpy: {script}", soft_wrap=True)
    console.print(f"Then give amc train {shlex.join(['--timings', str(out)])}", soft_wrap=True)


def _export(args: Export, console: Console) -> None:
    options = asdict(args)
    with Bars(console) as progress:
        written = export(options.pop("run"), **options, progress=progress)
    for file in written:
        line = f"{file.path}: {file.bytes / 1e6:.2f} MB; "
        line += f"outputs differ from the checkpoint's by {file.difference:.2g} of their size"
        if file.agreement is not None:
            line += f", and agree on {wording.percent(file.agreement)} of {file.samples} samples"
        console.print(line + ".", soft_wrap=True)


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
