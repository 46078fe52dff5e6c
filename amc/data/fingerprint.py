"""Tell whether data is what it was, in a time that does not grow with the pixels that it holds."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from amc.data.batches import nbytes
from amc.data.folders import walk
from amc.data.samples import Samples

MAX_BYTES = 256 << 20
"""How much of the content is read, evenly spread."""
MAX_FILES = 5000
"""Every file's name counts, but the sizes of only this many."""


def fingerprint(data: Any, samples: Samples | None) -> dict[str, Any] | None:
    """A hash of `samples`, which were made from `data`. Moving or copying the data keeps it."""
    if samples is None:
        return None
    digest, most = hashlib.sha256(), MAX_BYTES // nbytes(samples[:1].batch())
    if isinstance(data, str | os.PathLike):
        root, most = Path(data).expanduser(), 2  # these two show the preprocessing
        paths = walk(root, set()) if root.is_dir() else [str(root)]
        names = [path.removeprefix(str(root)).lstrip(os.sep) for path in paths]
        digest.update(os.fsencode("\n".join(names)))
        files = [root / name for name in names[:: len(names) // MAX_FILES + 1]]
        files = list(filter(Path.is_file, files))
        sizes = [file.stat().st_size for file in files]
        digest.update(repr(sizes).encode())
        for file in files[:: sum(sizes) // MAX_BYTES + 1]:
            if os.access(file, os.R_OK):
                with file.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
    count = min(max(most, 2), len(samples))
    for index in np.unique(np.linspace(0, len(samples) - 1, count, dtype=int)):
        for leaf in filter(torch.is_tensor, tree_leaves(samples[index : index + 1].batch())):
            digest.update(leaf.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return {"samples": len(samples), "content": digest.hexdigest()[:16]}
