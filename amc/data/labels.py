"""The labels of images, from a table such as labels.csv."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from amc.data.classes import Classify, composed, number_labels
from amc.data.files import EXTENSIONS, SPLITS
from amc.data.tables import NUMBER, Table, doubtful_comma, read_tables, to_float, width
from amc.errors import AmcError

_TABLES = (".csv", ".tsv")
_TABLE_NAME = re.compile(r"label|annotation|metadata|classes|target|truth|^gt$")
_FILE_TITLE = re.compile(r"(image|img|file|photo|picture)?s?(file)?(name|path|id)?")
_LABEL_TITLES = (
    re.compile(r"(label|target)s?"),
    re.compile(r"(label|target|class|classes|category)(id|idx|index|name)?"),
)
"""The titles of a column of labels. The first pattern that any column matches wins."""
_OTHER_TITLES = ("width", "height", "split", "set", "fold", "index", "unnamed0")
_NUMBER, _INTEGER = re.compile(rf"[-+]?{NUMBER}"), re.compile(r"[-+]?\d{1,18}")
_MISSING = re.compile(r"|nan|n/a|#n/a|#[\w/]+[!?]", re.IGNORECASE)
"""An empty cell, or what pandas and spreadsheets write for one that has no value."""

Parts = tuple[str, ...]


@dataclass
class Labels:
    """Some columns of a table, with a row for each image."""

    source: Path
    titles: list[str]
    rows: list[list[str]]
    every: list[str]
    """The whole first column, which may have classes that these images lack."""

    def __str__(self) -> str:
        return f"column{'s' * (len(self.titles) > 1)} {', '.join(self.titles)} of {self.source}"

    def targets(self, outputs: int | None, classify: Classify) -> np.ndarray:
        """Class indices for names and integers, and any other numbers as they are."""
        cells = [cell for row in self.rows for cell in row]
        numeric = all(map(_NUMBER.fullmatch, cells))
        if len(self.titles) > 1 and not (numeric and outputs in (None, len(self.titles))):
            raise AmcError(f"they may be any of the {self}: give one the title label")
        if numeric and (doubtful := doubtful_comma(cells)):
            raise AmcError(
                f"in {self.source}, the comma in {doubtful} may mark decimals or thousands: "
                "write every number as in 1234.5"
            )
        whole = len(self.titles) == 1 and all(map(_INTEGER.fullmatch, cells))
        if numeric and not whole:
            values = np.array(list(map(to_float, cells)), np.float32)
            return values.reshape(len(self.rows), -1) if len(self.titles) > 1 else values
        numbered = number_labels(cells, self.every, outputs, classify)
        if not isinstance(numbered, str):
            return numbered
        if whole and (outputs is None or all(0 <= int(cell) < outputs for cell in cells)):
            return np.array(list(map(int, cells)), np.int64)
        if not numeric and any(map(_NUMBER.fullmatch, cells)):
            text = next(cell for cell in cells if not _NUMBER.fullmatch(cell))
            raise AmcError(f"{text!r} in {self} is not a plain number, such as -1234.5")
        raise AmcError(f"the values in {self} are not the model's classes: {numbered}")


def find_labels(root: Path, paths: Sequence[str]) -> Labels | None:
    """The labels of the images at `paths`, from a table in or above `root`.

    It is an error if there seem to be labels and they cannot be used.
    """
    root = Path(os.path.abspath(root))  # noqa: PTH100 - a link keeps its own name
    files, failure = _files(root), None
    for source in _tables(root, files):
        try:
            if labels := _read(source, root, paths):
                return labels
            if source.parent == root:
                raise AmcError(f"no column of {source} has the names of the image files")
        except AmcError as error:
            failure = failure or error
    if failure:
        raise failure
    for file in files:
        suffix, named = file.suffix.lower(), _TABLE_NAME.search(file.stem.lower())
        if suffix in _TABLES or (named and suffix not in EXTENSIONS):
            raise AmcError(f"{file} is not read; if it holds labels, save it as labels.csv")
    return None


def _tables(root: Path, files: list[Path]) -> Iterator[Path]:
    """The tables among `root`'s `files` and above it whose names suggest these images' labels."""
    folders = [root, *root.parents[:1]]
    if root.parent.name.lower() in (*SPLITS, "images"):
        folders += root.parents[1:2]
    own = {folder.name.lower() for folder in folders[:-1]}
    for folder in folders:
        ranked = []
        for file in files if folder == root else _files(folder):
            stem = file.stem.lower()
            words = set(re.split(r"[\W_]+", stem))
            foreign = own & set(SPLITS) and words & set(SPLITS) and not words & own
            named = _TABLE_NAME.search(stem) or stem in own or stem in SPLITS
            if file.suffix.lower() in _TABLES and named and not foreign:
                ranked.append((not words & own, "label" not in stem, len(stem), file))
        yield from (file for *_, file in sorted(ranked))


def _files(folder: Path) -> list[Path]:
    """The files that are neither images nor hidden. A folder above the data may be unreadable."""
    _, _, names = next(os.walk(folder), ("", [], []))
    others = (name for name in names if not _is_image(name))
    return [folder / name for name in sorted(others) if not name.startswith((".", "~$"))]


def _read(source: Path, root: Path, paths: Sequence[str]) -> Labels | None:
    """The labels in one table, or None if it is not about these images."""
    find = cache(_Images(root, paths).find)
    tables = [table for table in read_tables(source) if table]
    parted = [table for table in tables if len(table[0][1]) > 1]
    columns = [
        (table, column, [find(cells[column]) for _, cells in table])
        for table in parted or tables[:1]
        for column in range(len(table[0][1]))
    ]

    def likelihood(choice: tuple[Table, int, list[tuple[int, int] | None]]) -> tuple[int, ...]:
        table, column, found = choice
        hits = {hit[0]: row[1][column] for row, hit in zip(table, found, strict=True) if hit}
        titled = any(_is_file_title(cells[column]) for _, cells in table[:10])
        return any(map(_is_image, hits.values())), len(hits), titled

    if not columns or not any((best := max(columns, key=likelihood))[2]):
        return None
    table, file_column, found = best
    start = _first_row(table, file_column, next(i for i, hit in enumerate(found) if hit))
    header = table[start - 1][1] if start else None
    titles = _label_columns(source, header, [cells for _, cells in table[start:]], file_column)
    rows: dict[int, tuple[int, list[str]]] = {}
    named = [(*hit, row) for hit, row in zip(found, table, strict=True) if hit]
    for image, depth, (line, cells) in sorted(named, key=lambda each: -each[1]):
        values = [cells[column] for column in titles]
        if header and width(cells) > width(header):
            raise AmcError(f"{source}, line {line} has more cells than the header")
        if image in rows and rows[image][0] == depth and rows[image][1] != values:
            raise AmcError(f"{source}, line {line} gives {cells[file_column]} a second label")
        rows.setdefault(image, (depth, values))
    rows = {i: row for i, row in rows.items() if not any(map(_MISSING.fullmatch, row[1]))}
    if missing := [path for i, path in enumerate(paths) if i not in rows]:
        raise AmcError(
            f"{source} has no label for {len(missing):,} of {len(paths):,} images, "
            f"such as {missing[0]}"
        )
    _check_folder(source, root, Path(os.path.abspath(paths[0])), rows[0][0])  # noqa: PTH100
    first, extension = min(titles), any(_is_image(cells[file_column]) for _, cells in table)
    listed = [c for _, c in table[start:] if _is_image(c[file_column]) or not extension]
    every = [cells[first] for cells in listed if not _MISSING.fullmatch(cells[first])]
    return Labels(source, list(titles.values()), [rows[i][1] for i in range(len(paths))], every)


def _check_folder(source: Path, root: Path, image: Path, depth: int) -> None:
    """A table above several folders must say which it means, if they use the same file names."""
    if source.parent == root or depth > len(image.relative_to(root).parts):
        return
    own, *rest = image.relative_to(source.parent).parts
    if own.lower() in source.stem.lower():
        return
    for other in source.parent.iterdir():
        if other.name != own and os.path.isfile(twin := other.joinpath(*rest)):  # noqa: PTH113
            raise AmcError(
                f"a row of {source} may mean {image} or {twin}: move it into the folder it is for"
            )


def _first_row(table: Table, column: int, first_found: int) -> int:
    """Where the rows of images start. Above them may be a header, and above that a title."""
    above = list(enumerate(cells for _, cells in table[:first_found]))[::-1]
    possible = [(i, cells) for i, cells in above if not _is_image(cells[column])]
    for i, cells in possible:
        if _is_file_title(cells[column]) or any(map(_LABEL_TITLES[1].fullmatch, map(_word, cells))):
            return i + 1
    return next((i + 1 for i, cells in possible if sum(map(bool, cells)) > 1), 0)


def _label_columns(
    source: Path, header: list[str] | None, rows: list[list[str]], file_column: int
) -> dict[int, str]:
    """The positions and titles of the columns that may hold the labels."""
    titles = {
        i: header[i] if header else str(i + 1)
        for i in range(len(rows[0]))
        if i != file_column and any(cells[i] for cells in rows)
    }
    for pattern in _LABEL_TITLES:
        if named := {i: title for i, title in titles.items() if pattern.fullmatch(_word(title))}:
            return named
    # A column without a title is pandas' index.
    titles = {i: title for i, title in titles.items() if title and not _is_file_title(title)}
    if titles := {i: title for i, title in titles.items() if _word(title) not in _OTHER_TITLES}:
        return titles
    raise AmcError(f"{source} has no column of labels: give one the title label")


class _Images:
    """An index that finds an image by the end of its path, with or without its extension."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        above = max(len(_parts(str(root))) - 2, 0)  # No table is looked for further up.
        self._paths = [_parts(os.path.abspath(path))[above:] for path in paths]  # noqa: PTH100
        self._by_end: dict[Parts, int | None] = {}
        """The image for each ending of a path, or None where several images end alike."""
        for index, (*folders, name) in enumerate(self._paths):
            stem = name.rpartition(".")[0]
            # A spreadsheet drops the leading zeros of a number.
            names = {name, stem, stem.lstrip("0") or "0" if stem.isdecimal() else stem}
            for end in ((*folders[i:], n) for n in names for i in range(len(folders) + 1)):
                self._by_end[end] = None if end in self._by_end else index

    def find(self, cell: str) -> tuple[int, int] | None:
        """The image that a cell names, and how many parts of their paths agree."""
        parts = _parts(cell)
        end = next((parts[i:] for i in range(len(parts)) if parts[i:] in self._by_end), ())
        if (index := self._by_end.get(end)) is None:
            return None
        if splits := [part for part in parts[-4:-1] if part in SPLITS]:
            own = [part for part in self._paths[index][-4:-1] if part in SPLITS]
            if own and own[-1] != splits[-1]:
                return None
        return index, len(end)


def _parts(path: str) -> Parts:
    return tuple(filter(None, composed(path).lower().replace("\\", "/").split("/")))


def _word(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _is_file_title(title: str) -> bool:
    return bool(_word(title) and _FILE_TITLE.fullmatch(_word(title)))


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)
