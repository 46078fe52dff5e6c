"""Timings kept between runs. Whatever is wrong with the cache, they are just taken again."""

import hashlib
import json
import math
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from amc.storage.files import replace_file

_UNUSABLE = (OSError, RuntimeError, ValueError)  # RuntimeError: the user has no home folder


def load(key: object, names: Collection[str]) -> dict[str, float] | None:
    """The seconds stored under `key`, if there is a sound number for each of `names`."""
    try:
        seconds = json.loads(_path(key).read_text(encoding="utf-8"))
    except _UNUSABLE:
        return None
    if not isinstance(seconds, dict) or seconds.keys() != set(names):
        return None
    sound = all(isinstance(s, float) and 0 < s < math.inf for s in seconds.values())
    return seconds if sound else None


def store(key: object, seconds: dict[str, float]) -> None:
    """Write whole or not at all, since another run may be reading."""
    with suppress(*_UNUSABLE):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps(seconds, indent=2).encode())


def _path(key: object) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not home.is_absolute():  # as the XDG specification asks
        home = Path.home() / ".cache"
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return home / "amc" / "latency" / f"{digest[:32]}.json"
