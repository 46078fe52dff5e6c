"""Run the user's random code repeatably, without disturbing the user's generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def reseed(seed: int) -> None:
    """Seed the global CPU generators. Only for use inside `seeded`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global CPU generators of Python, NumPy and torch, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        # `torch.manual_seed`, which agents and users' code call, also reseeds every GPU.
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices=gpus):
            reseed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def peek_seed() -> int:
    """A seed that follows from torch's global generator, which is not advanced."""
    with torch.random.fork_rng(devices=[]):
        return int(torch.randint(2**31, ()))
