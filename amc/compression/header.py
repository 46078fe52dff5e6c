"""The JSON that describes a packed model. Anyone may have written it, so all of it is checked."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from torch import nn

from amc.compression.coding import MAX_DIMENSIONS
from amc.compression.streams import Reader, number, require, stream
from amc.errors import AmcError
from amc.graph.transient import RESETS

MAX_BYTES = 2**22
MAX_TENSORS = 2**16
MAX_NAME = 1000
MAX_SIDE = 2**14

Check = Callable[[Any], bool]


def write_header(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":"), default=lambda array: array.tolist()).encode()
    return number(len(text)) + stream(text, zlib.Z_DEFAULT_STRATEGY)


def read_header(reader: Reader) -> dict[str, Any]:
    text = reader.stream(reader.number("the header's size", MAX_BYTES)).tobytes()
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise AmcError(f"the header is not JSON ({error})") from error
    require(type(header) is dict, "the header is not a JSON object")

    internal = vars(nn.Module())

    def is_member(name: Any) -> bool:
        """Not one of the tables, such as `_modules`, through which a module works."""
        if not _is_text(name):
            return False
        attribute = name.rpartition(".")[2]
        return attribute not in internal and not attribute.startswith("__")

    schema: dict[str, Check] = {
        "source": lambda value: type(value) is dict and _is_text(value.get("model")),
        "preprocessing": _optional(_is_preprocessing),
        "resolution": _optional(_is_resolution),
        "tensors": _list(is_member, 0, MAX_TENSORS),
        "shapes": _dict(is_member, _list(_optional(_list(_is_count, 0, MAX_DIMENSIONS)), 2, 2)),
        "attributes": _dict(is_member, lambda value: type(value) is list and len(value) == 2),
        "tied": _dict(is_member, is_member),
        "extras": _list(is_member, 0, MAX_TENSORS),
    }
    for key, is_valid in schema.items():
        require(key in header and is_valid(header[key]), f"the header has no valid {key!r}")
    resets = _dict(_is_text, lambda value: value in RESETS)
    require(resets(header.get("transient", {})), "the header has no valid 'transient'")
    names, tied = set(header["tensors"]), header["tied"]
    unique = len(names) == len(header["tensors"]) and names.isdisjoint(tied)
    require(unique, "the header names a tensor twice")
    require(names.issuperset(tied.values()), "the header ties a name to a tensor that is not there")
    return header


def _is_preprocessing(value: Any) -> bool:
    numbers = _optional(_list(_is_number, 1, MAX_SIDE))
    return (
        type(value) is dict
        and _list(_is_side, 3, 3)(value.get("input_size"))
        and all(numbers(value.get(key)) for key in ("mean", "std"))
    )


def _is_resolution(value: Any) -> bool:
    size = _list(_is_side, 2, 2)
    return type(value) is dict and all(size(value.get(key)) for key in ("original", "pruned"))


def _is_text(value: Any) -> bool:
    """Fit to stand in a message of one line."""
    return type(value) is str and len(value) <= MAX_NAME and value.isprintable()


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_side(value: Any) -> bool:
    return type(value) is int and 1 <= value <= MAX_SIDE


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list(item: Check, least: int, most: int) -> Check:
    return lambda v: type(v) is list and least <= len(v) <= most and all(map(item, v))


def _dict(key: Check, item: Check) -> Check:
    return lambda v: type(v) is dict and all(map(key, v)) and all(map(item, v.values()))
