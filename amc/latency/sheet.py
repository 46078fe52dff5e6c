"""Read timings.csv, as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from amc.errors import AmcError

_COLUMNS = ("file", "milliseconds")
_NUMBER = re.compile(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(?:ms)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_sheet(path: Path, files: Sequence[str]) -> list[float]:
    """The milliseconds of each of `files`. Other rows and columns are the user's notes."""
    places, numbers = {}, {}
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
        if not number or not 0 < float(number[1].replace(",", ".")) < math.inf:
            raise AmcError(f"{place}: {cell!r} is not plain milliseconds, such as 1234.5")
        places[file], numbers[file] = place, number[1]
    if missing := [file for file in files if file not in numbers]:
        raise AmcError(f"{path} has no row for {', '.join(missing)}")

    commas = [file for file, text in numbers.items() if "," in text]
    points = any("." in text for text in numbers.values())
    if commas and (points or all(_THOUSANDS.fullmatch(numbers[file]) for file in commas)):
        raise AmcError(
            f"{places[commas[0]]}: the comma in {numbers[commas[0]]} may mark decimals or "
            "thousands: write every time as in 1234.5"
        )
    return [float(numbers[file].replace(",", ".")) for file in files]


def _rows(path: Path) -> Iterator[tuple[int, str, str, bool]]:
    """Below the header: the line, the file, the time, and whether there are cells to spare."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables = [_table(text, delimiter) for delimiter in ",;\t"]
    except OSError as error:
        raise AmcError(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise AmcError(f"cannot read {path}: save it as CSV in UTF-8") from error
    for table in tables:
        for start, (_, header) in enumerate(table):
            titles = [title.lower() for title in header]
            if any(titles.count(column) != 1 for column in _COLUMNS):
                continue
            name, time = map(titles.index, _COLUMNS)
            width = max(i for i, title in enumerate(titles) if title) + 1
            for line, cells in table[start + 1 :]:
                cells += [""] * width
                yield line, cells[name], cells[time], any(cells[width:])
            return
    raise AmcError(f"{path} needs a header with one column named file and one named milliseconds")


def _table(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
