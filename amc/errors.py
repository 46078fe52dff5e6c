"""Errors for mistakes that the user can put right, and what their messages are made of."""

import re
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath


class AmcError(ValueError):
    """Bad input. The message is one line that names the cause; the CLI prints it as it is."""


class WorkerLost(AmcError):
    """Another process of the run has stopped. The run can be resumed."""


def first_line(error: BaseException) -> str:
    """What a library's error says, cut to fit such a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Report a failure in the user's code in one line, with the place in that code."""
    try:
        yield
    except AmcError:
        raise
    except (Exception, SystemExit) as error:  # a training script may parse its arguments on import
        places = [
            f" at {frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_code.co_filename.startswith((sys.prefix, sys.base_prefix, "<"))
            and not frame.f_globals.get("__name__", "").startswith("amc.")
        ]
        place, cause = "".join(places[-1:]), str(error).strip().partition("\n")[0]
        raise AmcError(f"{doing} failed{place}: {type(error).__name__}: {cause}") from error


def command_line(*words: str | PurePath) -> str:
    """Join `words`, quoted for a POSIX shell or, on Windows, for both cmd and PowerShell."""
    quote = _quote_for_windows if sys.platform == "win32" else shlex.quote
    return " ".join(quote(str(word)) for word in words)


def _quote_for_windows(word: str) -> str:
    """`subprocess.list2cmdline` is not for shells: it leaves & and brackets bare."""
    if re.fullmatch(r"[\w.:/\\+~-]+", word):
        return word
    # Backslashes before a quote would escape it, unless they are doubled.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'
