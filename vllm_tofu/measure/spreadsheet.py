"""The rows of a questions file that a spreadsheet saved as CSV."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.jsonl import MAX_LINE_CHARS, Json, open_text, parse_json

DELIMITERS = ",;\t|"
_IMAGE_COLUMN = re.compile(r"images?[ _]?\d*", re.IGNORECASE)


def is_spreadsheet(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def read_rows(path: Path) -> Iterator[tuple[int, Json]]:
    """Each row as a line of a JSONL file would be, with its line number."""
    csv.field_size_limit(MAX_LINE_CHARS)
    with open_text(path) as file:
        header_line, delimiter, header = _find_header(file, path)
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header_line + 1
        try:
            for row in rows:
                cells = [cell.strip() for cell in row]
                if any(cells[len(header) :]):
                    problem = f"more cells than columns; quote a cell that holds {delimiter!r}"
                    raise TofuError(f"{path}:{number}: {problem}")
                if any(cells) and cells != header:
                    yield number, _record(header, cells, f"{path}:{number}")
                number = header_line + rows.line_num + 1
        except csv.Error as error:
            raise TofuError(f"{path}:{number}: a quote is misplaced or open: {error}") from None


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    """A title may stand above it, and the spreadsheet's language decides the delimiter."""
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            header = [cell.strip() for cell in cells]
            if "question" in map(str.lower, header) and any(map(_IMAGE_COLUMN.fullmatch, header)):
                return number, delimiter, header
    raise TofuError(f"{path}: no header with the columns question and images")


def _record(header: list[str], cells: list[str], place: str) -> Json:
    record: Json = {"images": []}
    for column, cell in zip(header, cells, strict=False):
        if not cell:
            continue
        if _IMAGE_COLUMN.fullmatch(column):
            names = _structured(cell)
            if not isinstance(names, list):
                names = [name.strip() for name in re.split(r"[;|\n]", cell) if name.strip()]
            record["images"] += names
        elif column and column in record:
            raise TofuError(f"{place}: {column!r:.40} is given twice")
        else:
            record[column] = _structured(cell) if column.lower() == "answer" else cell
    return record


def _structured(cell: str) -> object:
    """A cell may hold a list or an object, as JSON."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return parse_json(cell)
    return cell
