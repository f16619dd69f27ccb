"""Tables as people save them: any usual separator, a title above the header, empty rows."""

import csv
import io
import math
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from qpcells.core.errors import QpcellsError
from qpcells.core.files import read_limited

MAX_TABLE_BYTES = 500_000_000
_SEPARATORS = ";\t|,"
_PREVIEW_CHARACTERS = 100_000
_HEADER_WITHIN_ROWS = 30
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    """Names in lower case with single spaces; empty if the table has no header."""
    rows: list[Row]
    separator: str
    skipped_text: bool = False
    """Whether a table with no header has other rows above it, which may be an unknown header."""

    def column(self, index: int) -> list[str]:
        return [row.cells[index] if index < len(row.cells) else "" for row in self.rows]

    def error(self, row: Row, problem: str) -> QpcellsError:
        return QpcellsError(f"{self.path}, line {row.line}: {problem}")

    def numbers(self, indices: Sequence[int]) -> list[list[float]]:
        """Read columns as numbers, with a decimal point or a decimal comma."""
        columns = [
            [re.sub(r"[\s']", "", text).replace("\N{MINUS SIGN}", "-") for text in self.column(i)]
            for i in indices
        ]
        texts = [text for column in columns for text in column]
        decimal = self.decimal_mark(texts)
        grouping = re.compile(
            rf"(?<=\d){re.escape('.' if decimal == ',' else ',')}(?=\d{{3}}(\D|$))"
        )

        def number(text: str, row: Row) -> float:
            try:
                if math.isfinite(value := float(grouping.sub("", text).replace(decimal, "."))):
                    return value
            except ValueError:
                pass
            raise self.error(row, f"'{text}' is not a number. Correct it, or delete the row.")

        return [
            [number(text, row) for text, row in zip(c, self.rows, strict=True)] for c in columns
        ]

    def decimal_mark(self, texts: Sequence[str]) -> str:
        marked = [text for text in texts if "," in text or "." in text]
        # 1,234 alone could be either; any other number with a mark settles it.
        for text in marked:
            if not re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text):
                last = max(".,", key=text.rfind)
                return last if text.count(last) == 1 else ".,".replace(last, "")
        for text in marked:
            if "," in text or self.separator == ";":
                raise self.error(
                    self.rows[texts.index(text) % len(self.rows)],
                    f"'{text}' could be a fraction or be in the thousands. "
                    "Save the numbers with no thousands separator and another number of decimals.",
                )
        return "."


def column_name(text: str) -> str:
    return " ".join(text.split()).casefold()


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running users' text as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_START) else cell


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_START) else cell


def read_table(path: Path, is_first_row: Callable[[list[str]], bool], wanted: str) -> Table:
    """Read a CSV, TSV or Excel table from the first row that `is_first_row` accepts.

    That row is the header, unless it starts with two numbers. `wanted` describes it in the error.
    """
    data = read_limited(path, MAX_TABLE_BYTES)
    try:
        if path.suffix.lower() == ".xlsx":
            separator, rows = "", list(_rows(_sheet_rows(data)))
        else:
            text = data.decode("utf-8-sig")
            separator = _separator(text, is_first_row)
            rows = list(_rows(_split(text, separator, strict=True)))
    except UnicodeDecodeError:
        raise QpcellsError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise QpcellsError(f"{path} is not a table: {error}. Save it as 'CSV UTF-8'.") from None
    if (found := _first_row(rows, is_first_row)) is None:
        raise QpcellsError(f"{path} has no row with {wanted}. Add one at the top.")
    above, first = found
    if len(first.cells) > 1 and all(re.match(r"[-+]?\d", cell) for cell in first.cells[:2]):
        return Table(path, [], rows[above:], separator, skipped_text=above > 0)
    return Table(path, [column_name(cell) for cell in first.cells], rows[above + 1 :], separator)


def _split(text: str, separator: str, strict: bool = False) -> Iterable[list[str]]:
    lines = io.StringIO(text, newline=None)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows(lines: Iterable[list[str]]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if any(
            cells := [unicodedata.normalize("NFC", cell).replace("\0", "").strip() for cell in line]
        ):
            yield Row(number, cells)


def _first_row(rows: Iterable[Row], accepts: Callable[[list[str]], bool]) -> tuple[int, Row] | None:
    near_top = enumerate(islice(rows, _HEADER_WITHIN_ROWS))
    return next(((n, row) for n, row in near_top if accepts([*map(column_name, row.cells)])), None)


def _separator(text: str, is_first_row: Callable[[list[str]], bool]) -> str:
    """Return the one that reveals the first row soonest. A comma, often a decimal, is last."""

    def rank(separator: str) -> tuple[float, bool]:
        found = _first_row(_rows(_split(text[:_PREVIEW_CHARACTERS], separator)), is_first_row)
        return (found[1].line, len(found[1].cells) == 1) if found else (math.inf, True)

    return min(_SEPARATORS, key=rank)


def _sheet_rows(data: bytes) -> list[list[str]]:
    import openpyxl  # slow to import

    def text(value: object) -> str:
        return "" if value is None else str(value).removesuffix(" 00:00:00")

    try:
        if (
            sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
            > MAX_TABLE_BYTES
        ):
            raise ValueError(f"it unpacks to over {MAX_TABLE_BYTES // 10**6} MB")
        with warnings.catch_warnings(action="ignore"):
            sheet = openpyxl.load_workbook(
                io.BytesIO(data), read_only=True, data_only=True
            ).worksheets[0]
            sheet.reset_dimensions()
            return [[text(value) for value in row] for row in sheet.iter_rows(values_only=True)]
    except Exception as error:  # openpyxl lets the errors of zip and XML through
        raise csv.Error(error) from error
