"""Choose the workers. Ray is imported only if they are Ray's."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from amc.cluster.workers import Workers
from amc.errors import AmcError
from amc.model.device import pick_device
from amc.progress import Progress


@contextmanager
def hire(count: int | None, progress: Progress, device: str | None = None) -> Iterator[Workers]:
    """`count` Ray workers; by default, one for each machine or GPU of the cluster that
    `RAY_ADDRESS` names. Without either, or for a count of 1, this process works alone."""
    address = os.environ.get("RAY_ADDRESS", "")
    address = "" if address == "local" else address  # Ray's word for no cluster
    if count == 1 or (count is None and not address):
        yield Workers()
        return
    if find_spec("ray") is None:
        cause = "--workers" if count else "RAY_ADDRESS is set, which"
        raise AmcError(f"{cause} needs Ray: pip install 'amc-prune[ray]'")
    was_set = "RAY_CLIENT_MODE" in os.environ
    from amc.cluster.pool import Pool
    from amc.cluster.session import session
    from amc.cluster.sharding import RayWorkers

    if not was_set:  # importing Ray sets it to its default
        os.environ.pop("RAY_CLIENT_MODE", None)

    with (
        session(address, count, pick_device(device).type) as crew,
        closing(Pool(crew, progress)) as pool,
    ):
        yield RayWorkers(pool)
