"""From a command line to a command's options, or to one line that says what is wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import partial
from typing import Annotated, Any

import tyro
from tyro import _errors as events

from amc.cli.arguments import COMMANDS, Command, Finetune, Train
from amc.errors import AmcError


class UsageError(AmcError):
    """The command line itself is wrong."""


def parse(argv: Sequence[str]) -> Command:
    """Raise `UsageError` for a bad command line; print help and exit for `--help` or nothing."""
    if argv and argv[0] not in (*COMMANDS, "-h", "--help"):
        raise UsageError(f"the command is one of {', '.join(COMMANDS)}, not {argv[0]!r}")
    for options in COMMANDS.values():
        _hide_none_defaults(options)
    with events.on_parse_error(partial(_complain, COMMANDS.get(argv[0]) if argv else None)):
        command = tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            prog="amc",
            description="Prune a trained PyTorch network to a FLOPs, size or latency budget.",
            args=argv or ["--help"],
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
        )
    if isinstance(command, Train) and not (command.model or command.run or command.resume):
        raise UsageError("--model is required")
    if isinstance(command, Finetune) and not (command.run or command.resume):
        raise UsageError("RUN is required")
    return command


def _hide_none_defaults(options: Any) -> None:
    """No "(default: None)" in the help. tyro has a switch for that only on each field."""
    no_hint = tyro.conf.arg(help_behavior_hint="")
    for option in fields(options):
        if is_dataclass(option.type):
            _hide_none_defaults(option.type)
        elif option.default is None:
            options.__annotations__[option.name] = Annotated[option.type, no_hint]


def _complain(command: Any, event: events.ParseErrorEvent) -> None:
    """One line in place of tyro's box."""
    match event:
        case (
            events.MissingArgs(unrecognized_tokens=[token, *_])
            | events.UnrecognizedArgs(tokens=[token, *_])
        ):
            message = f"unknown argument {token}{_suggestion(command, token)}"
        case events.MissingArgs(missing_arguments=[missing, *_]):
            message = f"{missing.arg.display_name()} is required"
        case events.InvalidChoice(argument=argument, value=value, choices=choices):
            listed = ", ".join(sorted(set(choices) - {"None"}))  # None is a default, not a choice
            message = f"{argument.display_name()} is one of {listed}, not {value!r}"
        case events.BadValue(argument=argument):
            message = f"{argument.display_name()} needs a value"
        case events.InstantiationFailure(argument=None, message=message):
            pass
        case events.InstantiationFailure(argument=argument, message=reason) if argument:
            message = f"{argument.display_name()}: {reason.splitlines()[0].rstrip('.')}"
        case _:
            return
    raise UsageError(message)


def _suggestion(command: Any, token: str) -> str:
    flag = token.partition("=")[0]
    close = get_close_matches(flag, list(_flags(command)), 1, 0.75)
    return f"; did you mean {close[0]}?" if close and close != [flag] else "; see --help"


def _flags(options: Any) -> Iterator[str]:
    for option in fields(options) if is_dataclass(options) else ():
        if is_dataclass(option.type):
            yield from _flags(option.type)
        else:
            yield f"--{option.name.replace('_', '-')}"
