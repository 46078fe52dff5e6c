"""A failure in the user's own code is bad input, and gets one line like any other."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from amc.errors import AmcError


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
