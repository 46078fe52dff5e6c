"""From a command line to a command's options, or to one line that says what is wrong."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, field, fields, is_dataclass, make_dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_origin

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
    blanks = {name: _without_defaults(options) for name, options in COMMANDS.items()}
    with events.on_parse_error(partial(_complain, COMMANDS.get(argv[0]) if argv else None)):
        parsed = tyro.extras.subcommand_cli_from_dict(
            blanks,
            prog="amc",
            description="Prune a trained PyTorch network to a FLOPs, size or latency budget.",
            args=argv or ["--help"],
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
        )
    typed = {name: value for name, value in option_values(parsed).items() if value is not None}
    try:
        command = _with_defaults(COMMANDS[argv[0]], typed)
    except AmcError as error:
        raise UsageError(str(error)) from error
    vars(command)["_typed"] = list(typed)
    if isinstance(command, Train) and not (command.model or command.run or command.resume):
        raise UsageError("--model is required")
    if isinstance(command, Finetune) and not (command.run or command.resume):
        raise UsageError("RUN is required")
    for path in (str(value) for value in typed.values() if isinstance(value, str | Path)):
        if os.path.expanduser(path).startswith("~"):  # noqa: PTH111 - pathlib raises RuntimeError
            raise AmcError(f"{path} starts with ~, and there is no such home folder")
    return command


def given(args: Command) -> dict[str, Any]:
    """The options that the user typed, by their keyword names. `args` comes from `parse`."""
    values = option_values(args)  # the settings have tidied them
    return {name: values[name] for name in vars(args)["_typed"]}


def option_values(options: Any) -> dict[str, Any]:
    """Each option's value, whichever group it is in. A command's class gives the defaults."""
    found: dict[str, Any] = {}
    for option in fields(options):
        if is_dataclass(option.type):
            found |= option_values(getattr(options, option.name, option.type))
        else:
            found[option.name] = getattr(options, option.name, None)
    return found


def _without_defaults(options: Any) -> Any:
    """A subclass whose options are None unless they are typed. Its help shows the real defaults."""
    blank: list[Any] = []
    for option in fields(options):
        kind: Any = option.type
        if is_dataclass(kind):
            group = _without_defaults(kind)
            blank.append((option.name, group, field(default_factory=group)))
        elif (default := option.default) is not MISSING:
            shown = " ".join(default) if isinstance(default, tuple) else default
            hint = "" if default is None else f"(default: {shown})"
            if get_origin(kind) is not Annotated:  # the annotated types all allow None
                kind = kind | None
            shows_default = tyro.conf.arg(help_behavior_hint=hint)
            blank.append((option.name, Annotated[kind, shows_default], None))
    members = {"__doc__": options.__doc__, "__post_init__": lambda _: None}
    return make_dataclass(
        options.__name__, blank, bases=(options,), namespace=members, frozen=True, kw_only=True
    )


def _with_defaults(options: Any, typed: dict[str, Any]) -> Any:
    groups = {
        x.name: _with_defaults(x.type, typed) for x in fields(options) if is_dataclass(x.type)
    }
    return options(**groups, **{x.name: typed[x.name] for x in fields(options) if x.name in typed})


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
        case events.InstantiationFailure(argument=argument, message=reason) if argument:
            message = f"{argument.display_name()}: {reason.splitlines()[0].rstrip('.')}"
        case _:
            return
    raise UsageError(message)


def _suggestion(command: Any, token: str) -> str:
    flag = token.partition("=")[0]
    flags = [f"--{name.replace('_', '-')}" for name in option_values(command)] if command else []
    close = get_close_matches(flag, flags, 1, 0.75)
    return f"; did you mean {close[0]}?" if close and close != [flag] else "; see --help"
