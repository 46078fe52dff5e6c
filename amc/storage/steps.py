"""The finished steps of an unfinished run, each in one safetensors file.

A run is deterministic, so resuming is running it again with the slow steps looked up. A step's
value is JSON that may hold tensors and arrays.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from amc.errors import AmcError
from amc.storage.files import replace_file


def read_step(path: Path) -> Any:
    """Tensors come back on the CPU."""

    def restore(node: dict[str, Any]) -> Any:
        if node.keys() == {"tensor"}:
            return file.get_tensor(node["tensor"]).clone()
        return file.get_tensor(node["array"]).clone().numpy() if "array" in node else node

    try:
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["value"], object_hook=restore)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise AmcError(f"{path} is damaged: delete it, and that step is done again") from error


def write_step(path: Path, value: Any) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def store(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        kind, key = "tensor" if torch.is_tensor(leaf) else "array", str(len(tensors))
        leaf = leaf if torch.is_tensor(leaf) else torch.from_numpy(leaf.copy())
        tensors[key] = leaf.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {kind: key}

    metadata = {"value": json.dumps(value, default=store)}
    replace_file(path, safetensors.torch.save(tensors, metadata))
