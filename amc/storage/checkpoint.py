"""`model.safetensors` and `manifest.json`, as docs/checkpoints.md specifies them.

Every format version that was ever written must keep opening.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from amc.errors import AmcError, command_line
from amc.storage.changes import Changes, apply, compare, first_difference, misfits, weights_hash
from amc.storage.files import MANIFEST, UNFINISHED, best_so_far

FORMAT = "amc-run"
VERSION = 1
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """A run's model, read and checked."""

    source: dict[str, Any]
    preprocessing: dict[str, Any] | None
    original_sha256: str
    changes: Changes
    tensors: dict[str, Tensor]
    resolution: dict[str, list[int]] | None
    """The "original" and the "pruned" model's height and width, where they differ."""
    kept: dict[str, list[int]] = field(default_factory=dict)

    @property
    def original_preprocessing(self) -> dict[str, Any]:
        found = dict(self.preprocessing or {})
        if found and self.resolution:
            found["input_size"] = [found["input_size"][0], *self.resolution["original"]]
        return found

    def was_pruned_from(self, model: nn.Module) -> bool:
        """Whether `model` has the original's weights, whatever its calls have left on it."""
        choices = [self.changes.transient, ()] if self.changes.transient else [()]
        return any(weights_hash(model, without) == self.original_sha256 for without in choices)

    def fits(self, architecture: nn.Module) -> bool:
        """Whether its tensors have the names and shapes of the original's."""
        return not misfits(architecture, self.changes, self.tensors)

    def restore(self, architecture: nn.Module) -> nn.Module:
        """The pruned model, made from a copy of the unpruned `architecture`."""
        return apply(architecture, self.changes, self.tensors)


def write_checkpoint(
    folder: Path,
    original: nn.Module,
    pruned: nn.Module,
    source: Mapping[str, Any],
    preprocessing: dict[str, Any] | None,
    kept: dict[str, list[int]],
    resolution: Mapping[str, Any] | None = None,
    original_sha256: str | None = None,
) -> None:
    """Write both files, then prove that they give `pruned` back.

    With `original_sha256`, `original` is only the architecture, and need not be trained.
    """
    changes, tensors = compare(original, pruned)
    weights = safetensors.torch.save(tensors, metadata={"format": "pt"})
    (folder / WEIGHTS).write_bytes(weights)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "source": stored_source(source),
        "preprocessing": preprocessing,
        "resolution": resolution,
        "original_sha256": original_sha256 or weights_hash(original, changes.transient),
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "weights_bytes": len(weights),
        "kept": kept,
        **asdict(changes),
    }
    del weights, tensors
    # The checksum is of what a reader will see: lists for tuples, strings for keys.
    checksum = _checksum(json.loads(to_json(manifest)))
    write_json(folder / MANIFEST, manifest | {"checksum": checksum})

    difference = first_difference(read_checkpoint(folder).restore(original), pruned)
    if difference is not None:
        raise AmcError(f"the model cannot be saved: {difference} would differ when it is loaded")


def read_checkpoint(folder: Path) -> Checkpoint:
    """Raise with the cause unless both files are as they were written.

    A run that was interrupted gives the best model that it had.
    """
    if not os.path.isdir(folder):  # noqa: PTH112 - pathlib raises for a name that is too long
        raise AmcError(f"no run folder at {folder}")
    if not os.path.lexists(folder / MANIFEST) and os.path.lexists(folder / UNFINISHED):
        if (best := best_so_far(folder)) is None:
            raise AmcError(
                f"the run in {folder} is unfinished and has no model yet: "
                f"{command_line('--resume', folder)} continues it"
            )
        folder = best
    manifest = _read_manifest(folder / MANIFEST)
    path = folder / WEIGHTS
    weights = _read(path)
    if len(weights) < manifest["weights_bytes"]:
        raise AmcError(
            f"{path} is truncated: it has {len(weights):,} of {manifest['weights_bytes']:,} bytes"
        )
    if hashlib.sha256(weights).hexdigest() != manifest["weights_sha256"]:
        raise AmcError(f"{path} was edited or replaced: its hash is not the one in {MANIFEST}")
    return Checkpoint(
        source=manifest["source"],
        preprocessing=manifest["preprocessing"],
        original_sha256=manifest["original_sha256"],
        changes=Changes.of(manifest),
        tensors=safetensors.torch.load(weights),
        resolution=manifest.get("resolution"),
        kept=manifest["kept"],
    )


def stored_source(source: Mapping[str, Any]) -> dict[str, Any]:
    """A model given as "folder/file.py:name" is stored without its folder, which is private."""
    return {**source, "model": Path(source.get("model", "")).name}


def to_json(value: Any, levels: int = 0, indent: str = "") -> str:
    """JSON with a line for each key of the first `levels` of objects, and lists on one line."""
    if not (levels and value and isinstance(value, dict)):
        return json.dumps(value, default=lambda array: array.tolist())
    inner = indent + "  "
    lines = [f"{inner}{json.dumps(k)}: {to_json(v, levels - 1, inner)}" for k, v in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(to_json(value, levels=2) + "\n", encoding="utf-8")


def _read_manifest(path: Path) -> dict[str, Any]:
    content = _read(path)
    try:
        manifest = json.loads(content)
    except ValueError as error:
        raise AmcError(f"{path} is truncated or damaged: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise AmcError(f"{path} is not the manifest of an AMC run")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise AmcError(
            f"{path} has format version {version}, newer than this AMC reads ({VERSION}): upgrade"
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise AmcError(f"{path} was edited or damaged: its checksum does not match")
    return manifest


def _checksum(manifest: dict[str, Any]) -> str:
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise AmcError(f"cannot read the run's {path}: {error.strerror}") from error
