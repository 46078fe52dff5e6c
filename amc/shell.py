"""Commands for users to paste into their shell."""

import re
import shlex
import sys
from pathlib import PurePath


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
