"""Weights files as users have them. They load whole or not at all, and never run code."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from amc.envs.adapters.unpickling import StateDict, read_state_dicts
from amc.errors import AmcError
from amc.graph.slicing import dotted

_WRAPPER_PARTS = ("module", "_orig_mod")  # left in keys by DataParallel and torch.compile
_TRAINING_STATE = re.compile(
    r"loss|criteri|(class|pos)_weight|(n_averaged|total_ops|total_params)$", re.IGNORECASE
)
"""Keys of a loss's buffers, AveragedModel's counter and thop's leftovers."""
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|shadow|averaged?)(?![a-z])|(?-i:EMA)", re.IGNORECASE)
_LAYER_STATE = re.compile(r"(bias|mean|std)$")


@dataclass
class _Match:
    """The tensors of the state dict at `place` that start with `prefix`, under a model's keys."""

    place: str
    prefix: str
    tensors: StateDict
    problems: list[list[str]]
    """The wrong shapes, the missing keys and the keys that the model lacks."""

    @property
    def key(self) -> str:
        return dotted(self.place, self.prefix)

    @property
    def faults(self) -> int:
        return sum(map(len, self.problems))

    def equals(self, other: "_Match") -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            torch.equal(value.to_dense(), other.tensors[key].to_dense())
            for key, value in self.tensors.items()
        )


class Weights:
    """The tensors of a safetensors or `torch.save` file, given as FILE or FILE:KEY.

    KEY is the dotted keys that lead to a state dict, then any prefix of its own keys. A dot alone
    is the top of the file. Without KEY, the file must hold one set of weights for the model.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.key = _split(os.fspath(path))
        self._state_dicts = read_state_dicts(self.path)
        self.tensors = {
            dotted(place, key): value
            for place, tensors in self._state_dicts.items()
            for key, value in tensors.items()
        }
        """The tensors under KEY, by their full keys."""
        if self.key:
            self.key = self._full_key(self.key)
            self.tensors = {k: v for k, v in self.tensors.items() if _is_under(k, self.key)}

    def named_as(self, state: Mapping[str, Any]) -> StateDict:
        """The tensors that come nearest to a model's state dict, under its keys."""
        first, *others = matches = self._nearest(state)
        whole = not any(first.problems[1:])
        if whole and any(_shapes(other.tensors) != _shapes(first.tensors) for other in others):
            raise self._several(matches)
        return first.tensors

    def load_into(self, model: nn.Module) -> None:
        """Replace all of the model's weights, or none."""
        state = model.state_dict(keep_vars=True)
        match, *others = matches = self._nearest(state)
        if match.faults:
            shown = [problem for kind in match.problems for problem in kind[:2]]
            more = f"; and {match.faults - len(shown)} more" if match.faults > len(shown) else ""
            name = self.path if self.key is None else self._spec(match.key)
            raise AmcError(f"{name} does not fit the model: {'; '.join(shown)}{more}")
        if not all(map(match.equals, others)):
            raise self._several(matches)
        if self.key != match.key and (left := next(self._left_out(matches), None)):
            raise AmcError(
                f"{self.path} also holds {left}, which may belong to the trained model and has no "
                f"place in this one: to leave it out, give --weights {self._spec(match.key)}"
            )
        if broken := next((k for k, value in match.tensors.items() if value.isnan().any()), None):
            raise AmcError(f"{self.path} has NaN in {broken}")
        state.update(match.tensors)
        model.load_state_dict(state)

    def _full_key(self, key: str) -> str:
        """Complete `key` with the keys that lead to it, if it occurs in only one place."""
        if any(_is_under(name, key) for name in self.tensors):
            return key
        splits = (f".{name}".partition(f".{key}.") for name in self.tensors)
        places = list(dict.fromkeys(dotted(head[1:], key) for head, found, _ in splits if found))
        if len(places) == 1:
            return places[0]
        known = places or list(dict.fromkeys(name.partition(".")[0] for name in self.tensors))
        if len(known) == 1:
            known = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in self.tensors))
        raise AmcError(
            f"{self.path} has no weights under {key}; it has tensors under {', '.join(known[:8])}"
        )

    def _nearest(self, state: Mapping[str, Any]) -> list[_Match]:
        """The matches with the fewest faults. If KEY itself fits, it is the only one."""
        known = {_bare(key): key for key in state}
        needed = len({id(v) for key, v in state.items() if not _is_optional(key, v)})
        matches = []
        for place, tensors in self._state_dicts.items():
            counts = Counter(p for key in tensors for p, rest in _cuts(key) if _bare(rest) in known)
            most = max(counts.values(), default=0)
            prefixes = [prefix for prefix, count in counts.items() if 4 * count > most]
            copies = [p for p in prefixes if counts[p] >= needed or _AVERAGED.search(p)]
            if self.key and _is_under(self.key, place):
                prefixes.append(_relative(self.key, place))
            for prefix in dict.fromkeys(prefixes or [""]):
                if _is_under(dotted(place, prefix), self.key or ""):
                    inner = [p for p in copies if p != prefix and _is_under(p, prefix)]
                    if named := _renamed(tensors, prefix, inner, state, known):
                        matches.append(_Match(place, prefix, named, _problems(named, state)))
        if not matches:
            return [_Match(self.key or "", "", {}, _problems({}, state))]
        matches.sort(key=lambda match: (not match.tensors.keys() & state, match.faults))
        fewest = [match for match in matches if match.faults == matches[0].faults]
        unique: dict[tuple[int, ...], _Match] = {}
        for match in fewest:  # Those that differ only by a wrapper's name hold the same tensors.
            unique.setdefault(tuple(map(id, match.tensors.values())), match)
        return [match for match in fewest if match.key == self.key] or list(unique.values())

    def _left_out(self, matches: list[_Match]) -> Iterator[str]:
        """Keys of layers beside the model's, and of averaged weights that are no state dict."""
        used = {id(value) for match in matches for value in match.tensors.values()}
        beside = {id(value) for value in self._state_dicts[matches[0].place].values()}
        for key, value in self.tensors.items():
            if id(value) in used or _TRAINING_STATE.search(key):
                continue
            is_layer = value.ndim > 1 or _LAYER_STATE.search(key)
            if is_layer and (id(value) in beside or _AVERAGED.search(key)):
                yield key

    def _several(self, matches: list[_Match]) -> AmcError:
        choices = " or ".join(f"--weights {self._spec(match.key)}" for match in matches[:8])
        return AmcError(f"{self.path} holds several sets of weights for the model: give {choices}")

    def _spec(self, key: str) -> str:
        return f"{self.path}:{key or '.'}"


def _split(spec: str) -> tuple[Path, str | None]:
    """Split FILE:KEY after the longest start that is a file, since a path may have colons."""
    ends = [len(spec), *(i for i in reversed(range(len(spec))) if spec[i] == ":")]
    for end in ends:
        if os.path.isfile(file := os.path.expanduser(spec[:end])):  # noqa: PTH111, PTH113
            return Path(file), spec[end + 1 :].strip(".") if spec[end + 1 :] else None
    raise AmcError(f"no such weights file: {spec}")


def _renamed(
    tensors: StateDict,
    prefix: str,
    copies: list[str],
    state: Mapping[str, Any],
    known: Mapping[str, str],
) -> StateDict:
    """The tensors under `prefix`, less training state and other `copies` of the model within it."""
    inside = {_relative(k, prefix): value for k, value in tensors.items() if _is_under(k, prefix)}
    copies = [_relative(copy, prefix) for copy in copies]
    named = {}
    for key, value in inside.items():
        own = key if key in state else known.get(_bare(key))
        if own is None:
            if not _TRAINING_STATE.search(key) and not any(_is_under(key, c) for c in copies):
                named[key] = value
        elif own == key or own not in inside:
            named[own] = value
    return named


def _problems(tensors: StateDict, state: Mapping[str, Any]) -> list[list[str]]:
    # safetensors stores a shared tensor once.
    covered = {id(state[key]) for key in tensors if key in state}
    shapes = [
        f"{key} is {tuple(value.shape)} in the file and {tuple(state[key].shape)} in the model"
        for key, value in tensors.items()
        if key in state and value.shape != state[key].shape
    ]
    missing = [
        f"{key} is missing"
        for key, value in state.items()
        if id(value) not in covered and not _is_optional(key, value)
    ]
    return [shapes, missing, [f"{key} is not in the model" for key in tensors if key not in state]]


def _is_optional(key: str, value: Any) -> bool:
    """Old files have no batch counters, and thop's leftovers in a model are no weights."""
    counters = ("num_batches_tracked", "total_ops", "total_params")
    return not isinstance(value, Tensor) or key.endswith(counters)


def _shapes(tensors: StateDict) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in tensors.items() if value.ndim}


def _cuts(key: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a key into a prefix and the rest."""
    parts = key.split(".")
    return ((".".join(parts[:i]), ".".join(parts[i:])) for i in range(len(parts)))


def _is_under(key: str, prefix: str) -> bool:
    return not prefix or f"{key}.".startswith(f"{prefix}.")


def _relative(key: str, prefix: str) -> str:
    return key.removeprefix(prefix).removeprefix(".")


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_PARTS)
