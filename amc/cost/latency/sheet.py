"""Read timings.csv, as people and spreadsheets save it."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from amc.data.tables import NUMBER, doubtful_comma, read_tables, to_float, width
from amc.errors import AmcError

_COLUMNS = ("file", "milliseconds")
_NUMBER = re.compile(rf"\+?({NUMBER})\s*(?:ms)?", re.IGNORECASE)


def read_sheet(path: Path, files: Sequence[str]) -> list[float]:
    """The milliseconds of each of `files`. Other rows and columns are the user's notes."""
    places: dict[str, str] = {}
    numbers: dict[str, str] = {}
    for line, name, cell, spills in _rows(path):
        file = name.lower().removesuffix(".onnx") + ".onnx"
        if file not in files:
            continue
        place = f"{path}, line {line}"
        if file in numbers:
            raise AmcError(f"{place}: {file} has a second row: keep one")
        if not cell:
            raise AmcError(f"{place}: {file} has no time: run time_probes.py, or fill it in")
        if spills:
            raise AmcError(f"{place} has more cells than the header: write decimals as in 1.5")
        number = _NUMBER.fullmatch(cell)
        if not number or not 0 < to_float(number[1]) < math.inf:
            raise AmcError(f"{place}: {cell!r} is not plain milliseconds, such as 1234.5")
        numbers[file] = number[1]
        places.setdefault(number[1], place)
    if missing := [file for file in files if file not in numbers]:
        raise AmcError(f"{path} has no row for {', '.join(missing)}")

    if doubtful := doubtful_comma(numbers.values()):
        raise AmcError(
            f"{places[doubtful]}: the comma in {doubtful} may mark decimals or "
            "thousands: write every time as in 1234.5"
        )
    return [to_float(numbers[file]) for file in files]


def _rows(path: Path) -> Iterator[tuple[int, str, str, bool]]:
    """Below the header: the line, the file, the time, and whether there are cells to spare."""
    for table in read_tables(path):
        for start, (_, header) in enumerate(table):
            titles = [title.lower() for title in header]
            if any(titles.count(column) != 1 for column in _COLUMNS):
                continue
            name, time = map(titles.index, _COLUMNS)
            for line, cells in table[start + 1 :]:
                yield line, cells[name], cells[time], width(cells) > width(header)
            return
    raise AmcError(f"{path} needs a header with one column named file and one named milliseconds")
