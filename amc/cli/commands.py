"""Each command: call the library, print what it found, and say what to type next."""

import os
from dataclasses import asdict
from functools import partial
from typing import Any

from rich.console import Console

from amc.cli.arguments import Command, Compress, Eval, Export, Finetune, Inspect, Probes, Train
from amc.cli.bars import Bars
from amc.cli.compress import compress_command
from amc.cli.jobs import command_of, own_model, typed
from amc.cli.tables import exit_status, print_curve, print_figures, print_inspection, print_summary
from amc.cost.latency import Runtime
from amc.errors import command_line
from amc.model.device import pick_device
from amc.parallel import joined
from amc.report import wording
from amc.result import REPORT
from amc.storage.files import check_writable
from amc.storage.run import Job
from amc.workflows.finetune import tune
from amc.workflows.inspect import architecture, inspect, probes
from amc.workflows.saved import evaluate, export


def execute(command: Command) -> int:
    """Run a command that makes no run, and return its exit status."""
    console = _console()
    match command:
        case Compress():
            return compress_command(command, console)
        case Inspect():
            _inspect(command, console)
        case Probes():
            _probes(command, console)
        case Eval():
            _eval(command, console)
        case Export():
            _export(command, console)
    return 0


def work(args: Train | Finetune, job: Job[Any]) -> int:
    """The commands that make a run."""
    console = _console(quiet=not job.leader)
    with Bars(console) as progress:
        if isinstance(args, Train):
            # The other commands need not wait for stable-baselines3.
            from amc.workflows.prune import run_job

            results = run_job(job, progress, default_folder=True)
        else:
            with joined() as team:
                results = list(filter(None, [tune(job, team, progress, default_folder=True)]))
    if not results:
        return 0
    savers = {r.label: partial(r.save, command=command_of(args, job)) for r in results}
    paths = job.publish(savers, results[0].adapter.name)

    model = ", model=<your unpruned model>" if own_model(job) else ""
    for result, saved in zip(results, paths, strict=True):
        print_summary(console, result.summary)
        console.print(f"\nSaved. In Python: amc.load({str(saved)!r}{model})", soft_wrap=True)
        if (saved / REPORT).exists():
            console.print(f"Report: {saved / REPORT}", soft_wrap=True)
    if results[1:]:
        print_curve(console, {result.label: result.summary for result in results})

    data, test, weights = (job.inputs[name] for name in ("data", "test_data", "weights"))
    words = ["--data", str(data)] if data and result.adapter.preprocessing is None else []
    sound = [path for r, path in zip(results, paths, strict=True) if not r.summary.shortfall]
    for saved in sound[-1:]:
        ship = typed("export", str(saved), *own_model(job), *words)
        console.print(f"Ship: {ship}", soft_wrap=True)
    test = test if result.summary.measured_on == "test" else None
    own_test = not test and result.summary.measured_on == "test"
    needs_data = not own_test and (test or data or "synthetic" in result.summary.counts)
    first = "" if own_test or needs_data else "give the adapter a test_data(), then "
    words = ["--data", str(test or "path/to/test-images")] if needs_data else []
    words += [*own_model(job), *(["--weights", str(weights)] if weights else [])]
    console.print(f"Next: {first}{typed('eval', str(saved), *words)}", soft_wrap=True)
    return exit_status(result.summary for result in results)


def _console(quiet: bool = False) -> Console:
    # A notebook's backend may not be installed here, and the report needs none.
    os.environ.pop("MPLBACKEND", None)
    # Names and paths are the user's text, in which brackets and colons mean nothing.
    return Console(markup=False, emoji=False, highlight=False, quiet=quiet)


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
    script = command_line("python", out / "time_probes.py")
    console.print(f"On the device, with onnxruntime and numpy: {script}", soft_wrap=True)
    console.print(f"Then give amc train {command_line('--timings', out)}", soft_wrap=True)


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
        if file.spared:
            console.print(
                f"  {file.spared:.0%} of its operators stay in float32, to keep it right."
            )
        if file.seconds:
            console.print(f"  {1e3 * file.seconds:.3g} ms ({file.runtime}).")


def _eval(args: Eval, console: Console) -> None:
    with Bars(console) as progress:
        found = evaluate(args.run, args.data, args.model, args.weights, args.device, progress)
    pruned = found.models["pruned"]
    print_figures(console, found.models, found.metric, wording.quality(pruned, found.samples))
    lack = " They have no labels that give a score." if pruned.score is None else ""
    console.print(f"Measured on {found.samples:,} samples.{lack}")
    for sentence in wording.certainty(pruned, found.samples, found.metric):
        console.print(sentence)
    if found.on_own_data:
        console.print(
            "They are from the adapter's data(), which runs train on by default, so the figures "
            "may be too good: its test_data() or --data takes unseen ones."
        )
