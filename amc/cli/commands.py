"""Each command: call the library, print what it found, and say what to type next."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from amc.cli.advice import command_of, own_model, typed
from amc.cli.arguments import Command, Compress, Eval, Export, Finetune, Inspect, Probes, Train
from amc.cli.bars import Bars
from amc.cli.tables import print_curve, print_figures, print_inspection, print_summary
from amc.compression.packed import SUFFIX
from amc.cost.latency import Runtime
from amc.errors import AmcError, command_line
from amc.model.device import pick_device
from amc.report import wording
from amc.result import REPORT, Result, check_new_file
from amc.storage.files import DEFAULT_PARENT, check_writable, free_path
from amc.workflows.evaluate import evaluate
from amc.workflows.inspect import architecture, inspect, probes
from amc.workflows.request import Request
from amc.workflows.workers import launched_rank

SHORTFALL = 3
"""The exit status of a model that was saved, but misses what was asked."""


def execute(command: Command, request: Request[Any] | None) -> int:
    """Run a command, and return its exit status."""
    os.environ.pop("MPLBACKEND", None)  # a notebook's may not be installed, and none is needed
    # Names and paths are the user's text, in which brackets and colons mean nothing.
    quiet = bool(request and request.launched and launched_rank())
    console = Console(markup=False, emoji=False, highlight=False, quiet=quiet)
    match command:
        case Train() | Finetune() if request:
            return _train(command, request, console)
        case Compress() if request:
            return _compress(command, request, console)
        case Inspect():
            _inspect(command, console)
        case Probes():
            _probes(command, console)
        case Eval():
            _eval(command, console)
        case Export():
            _export(command, console)
    return 0


def _train(args: Train | Finetune, request: Request[Any], console: Console) -> int:
    # The other commands need not wait for stable-baselines3.
    from amc.workflows.finetune import finetune_run
    from amc.workflows.prune import prune_model

    with Bars(console) as progress:
        verb: Any = prune_model if isinstance(args, Train) else finetune_run
        if (results := request.perform(verb, progress)) is None:
            return 0
    savers = {r.label: partial(r.save, command=command_of(args, request)) for r in results}
    paths = request.run.publish(savers, results[0].adapter.name)
    for result, saved in zip(results, paths, strict=True):
        print_summary(console, result.summary)
        _print_saved(console, saved, request)
        if (saved / REPORT).exists():
            console.print(f"Report: {saved / REPORT}", soft_wrap=True)
    if results[1:]:
        print_curve(console, {result.label: result.summary for result in results})
    sound = [path for r, path in zip(results, paths, strict=True) if not r.summary.shortfall]
    _print_next(console, results[-1], (sound or paths)[-1], request, ships=bool(sound))
    return SHORTFALL * (len(sound) < len(results))


def _print_saved(console: Console, path: Path, request: Request[Any]) -> None:
    model = ", model=<your unpruned model>" if own_model(request) else ""
    console.print(f"\nSaved. In Python: amc.load({str(path)!r}{model})", soft_wrap=True)


def _print_next(
    console: Console, result: Result, saved: Path, request: Request[Any], ships: bool
) -> None:
    inputs, own, tested = request.inputs, own_model(request), result.summary.measured_on == "test"
    if ships:
        words = (
            ["--data", str(inputs.data)] if inputs.data and not result.adapter.preprocessing else []
        )
        console.print(f"Ship: {typed('export', str(saved), *own, *words)}", soft_wrap=True)
    test = inputs.test_data if tested else None
    needs_data = test or (not tested and (inputs.data or "synthetic" in result.summary.counts))
    first = "" if tested or needs_data else "give the adapter a test_data(), then "
    words = ["--data", str(test or "path/to/test-images")] if needs_data else []
    words += [*own, *(["--weights", str(inputs.weights)] if inputs.weights else [])]
    console.print(f"Next: {first}{typed('eval', str(saved), *words)}", soft_wrap=True)


def _compress(args: Compress, request: Request[Any], console: Console) -> int:
    if not (args.run or args.model):
        raise AmcError("name a run to compress, or give --model")
    out = args.out and args.out.expanduser()
    check_new_file(out or free_path(DEFAULT_PARENT / "model", SUFFIX))
    from amc.workflows.compress import compress_model

    with Bars(console) as progress:
        if (result := request.perform(compress_model, progress)) is None:
            return 0
    # Should `out` have been taken in the meantime, a numbered name saves the work.
    path = result.save(out and free_path(out.with_suffix(""), SUFFIX))
    print_summary(console, result.summary)
    kept, weights = map(sum, zip(*result.summary.widths.values(), strict=True))
    console.print(
        f"File: {result.size:,} bytes, {result.original_bytes / result.size:.1f}× smaller than "
        f"the {result.original_bytes:,} of the unpruned float32 parameters.\n"
        f"Nonzero weights: {kept:,} of {weights:,} ({kept / weights:.2%}).\n"
        "This shrinks the file, not the run time: the model is unpacked to dense float32 weights. "
        "amc train makes a model faster."
    )
    _print_saved(console, path, request)
    return SHORTFALL * bool(result.summary.shortfall)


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
    from amc.workflows.export import export  # ONNX takes a second or two to import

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
