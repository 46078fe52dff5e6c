"""CSV files, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from amc.errors import AmcError

Table = list[tuple[int, list[str]]]
"""The line number and the cells of each row that is not empty. All rows are equally long."""

NUMBER = r"(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
"""The pattern of an unsigned number, with a decimal point or comma."""
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_tables(path: Path) -> list[Table]:
    """The file read with commas, with semicolons and with tabs. The caller picks by content."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return [_table(text, delimiter) for delimiter in ",;\t"]
    except OSError as error:
        raise AmcError(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise AmcError(f"cannot read {path}: save it as CSV in UTF-8") from error


def width(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def to_float(number: str) -> float:
    return float(number.replace(",", "."))


def doubtful_comma(numbers: Collection[str]) -> str | None:
    """The first of the numbers that has a comma, if their commas may mark thousands."""
    commas = [text for text in numbers if "," in text]
    if commas and (any("." in text for text in numbers) or all(map(_THOUSANDS.fullmatch, commas))):
        return commas[0]
    return None


def _table(text: str, delimiter: str) -> Table:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    longest = max((len(cells) for _, cells in rows), default=0)
    return [(line, cells + [""] * (longest - len(cells))) for line, cells in rows if any(cells)]
