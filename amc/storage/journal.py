"""The work of an unfinished run, kept on disk so that it need not be done twice.

A run is deterministic, so resuming is running it again with the slow steps looked up. An entry is
JSON that may hold tensors and arrays, in one safetensors file. Importing this needs no PyTorch.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from amc.errors import AmcError
from amc.storage.files import best_so_far, replace_file, staged

T = TypeVar("T")

INTERVAL = 10.0
"""Seconds between two saves of a phase that is in progress."""
MAX_OVERHEAD = 0.02
"""The share of the time that those saves may take."""


class Journal:
    """Without a folder, it keeps nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self._advanced = folder, False
        self._next = time.monotonic() + INTERVAL

    def keep(self, name: str, compute: Callable[[], T]) -> T:
        """The entry, computed now if there is none. Tensors come back on the CPU."""
        if (value := self.get(name)) is None:
            self.put(name, value := compute())
        return value

    def due(self) -> bool:
        """Whether a phase should save how far it is."""
        return self.folder is not None and time.monotonic() >= self._next

    def get(self, name: str) -> Any:
        if self.folder is None or not (path := self.folder / f"{name}.safetensors").exists():
            return None
        from safetensors import SafetensorError, safe_open

        def restore(node: dict[str, Any]) -> Any:
            if node.keys() == {"tensor"}:
                return file.get_tensor(node["tensor"]).clone()
            return file.get_tensor(node["array"]).clone().numpy() if "array" in node else node

        try:
            with safe_open(path, "pt") as file:
                return json.loads(file.metadata()["value"], object_hook=restore)
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise AmcError(f"{path} is damaged: delete it, and that step is done again") from error

    def put(self, name: str, value: Any) -> None:
        if self.folder is None:
            return
        import safetensors.torch
        import torch

        start, tensors = time.monotonic(), dict[str, torch.Tensor]()

        def store(leaf: Any) -> Any:
            if isinstance(leaf, np.generic):
                return leaf.item()
            kind, key = "tensor" if torch.is_tensor(leaf) else "array", str(len(tensors))
            leaf = leaf if torch.is_tensor(leaf) else torch.from_numpy(leaf.copy())
            tensors[key] = leaf.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {kind: key}

        metadata = {"value": json.dumps(value, default=store)}
        replace_file(self.folder / f"{name}.safetensors", safetensors.torch.save(tensors, metadata))
        self._advanced = True
        self._next = start + max(INTERVAL, (time.monotonic() - start) / MAX_OVERHEAD)

    @contextmanager
    def on_interrupt(self, best: Callable[[], Callable[[Path], None] | None]) -> Iterator[None]:
        """On Ctrl-C, leave the best model so far: `best` gives what writes it, if there is one."""
        try:
            yield
        except KeyboardInterrupt:
            last = self.folder and best_so_far(self.folder.parent)
            # A resumed run that is still catching up has less to offer than it left before.
            if self.folder and (self._advanced or not last) and (write := best()):
                number = int(last.name.removeprefix("best-")) + 1 if last else 1
                with staged(self.folder / f"best-{number}") as folder:
                    write(folder)
            raise


NO_JOURNAL = Journal()
