"""`amc compress`: run it, save the file, and say what that is good for."""

from dataclasses import asdict

from rich.console import Console

from amc.cli.arguments import Compress
from amc.cli.bars import Bars
from amc.cli.tables import exit_status, print_summary
from amc.compression.result import SUFFIX, Compressed, check_new_file
from amc.errors import AmcError
from amc.settings import names_code
from amc.storage.files import DEFAULT_PARENT, free_path

NO_FASTER = (
    "This shrinks the file, not the run time: the model is unpacked to dense float32 weights. "
    "amc train makes a model faster."
)


def compress_command(args: Compress, console: Console) -> int:
    if (source := args.run or args.model) is None:
        raise AmcError("name a run to compress, or give --model")
    out = args.out and args.out.expanduser()
    check_new_file(out or free_path(DEFAULT_PARENT / "model", SUFFIX))
    from amc.workflows.compress import (
        compress,  # the other commands need not wait for stable-baselines3
    )

    with Bars(console) as progress:
        result = compress(
            source,
            args.data,
            test_data=args.test_data,
            model=args.model if args.run else None,
            weights=args.weights,
            progress=progress,
            **asdict(args.images),
            **asdict(args.settings),
        )
    # Should `out` have been taken in the meantime, a numbered name saves the work.
    path = result.save(out and free_path(out.with_suffix(""), SUFFIX))
    _print_compressed(console, result)
    argument = ", model=<your unpruned model>" if names_code(args.model) else ""
    console.print(f"\nSaved. In Python: amc.load({str(path)!r}{argument})", soft_wrap=True)
    return exit_status([result.summary])


def _print_compressed(console: Console, result: Compressed) -> None:
    summary = result.summary
    print_summary(console, summary)
    if 4 * summary.models["original"].params < result.original_bytes:
        console.print("The original here is the run's model: see amc eval for what pruning lost.")
    kept, weights = map(sum, zip(*summary.widths.values(), strict=True))
    console.print(
        f"File: {result.size:,} bytes, {result.original_bytes / result.size:.1f}× smaller than "
        f"the {result.original_bytes:,} of the unpruned float32 parameters."
    )
    console.print(f"Nonzero weights: {kept:,} of {weights:,} ({kept / weights:.2%}).")
    console.print(NO_FASTER)
