"""Run PyTorch's tracers and exporters without their noise."""

import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO


@contextmanager
def quietly() -> Iterator[None]:
    """Turn off logs, warnings and garbage collection, which would take a sixth of the time."""
    level, collecting = logging.root.manager.disable, gc.isenabled()
    silence = logging.NullHandler()  # without a handler, `logging.warning` installs one for good
    logging.root.addHandler(silence)
    logging.disable(logging.CRITICAL)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
        logging.root.removeHandler(silence)
        if collecting:
            gc.enable()
