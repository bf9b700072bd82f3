"""JSON Lines files, with errors that name the file and the line."""

import csv
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TextIO, TypeVar

from pydantic import BaseModel, ValidationError

from vllm_tofu.errors import TofuError

MAX_LINE_CHARS = 1 << 29
Record = TypeVar("Record", bound=BaseModel)
Json = dict[str, Any]
"""An object whose shape a user or a server decides."""


class WrittenNumber(float):
    """Prints as the file spelled it, so that 9.60 does not become 9.6."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def parse_json(text: str) -> Any:
    return json.loads(text, parse_float=WrittenNumber)


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Turns a complaint about the data into a one-line error that starts with its place."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ").replace("at line 1 column", "at column")
        raise TofuError(f"{place}: {field}: {cause}" if field else f"{place}: {cause}") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise TofuError(f"{place}: not valid JSON: {cause}") from None
    except RecursionError:
        raise TofuError(f"{place}: the JSON is nested too deeply") from None
    except UnicodeDecodeError:
        raise TofuError(f"{place}: not UTF-8 text; save it as UTF-8") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise TofuError(f"{place}: damaged or incomplete: {error}") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file, blaming(path):
        yield file


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, one at a time, with their numbers."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARS:
                limit = f"a line may have at most {MAX_LINE_CHARS:,} characters"
                raise TofuError(f"{path}:{number}: {limit}")
            if not line.isspace():
                yield number, line


def read_objects(path: Path) -> Iterator[tuple[int, Json]]:
    for number, line in read_lines(path):
        if not line.lstrip().startswith("{"):
            raise TofuError(f"{path}:{number}: each line must be one JSON object")
        with blaming(f"{path}:{number}"):
            record = parse_json(line)
        yield number, record


def read_jsonl(path: Path, kind: type[Record]) -> Iterator[Record]:
    for number, line in read_lines(path):
        with blaming(f"{path}:{number}"):
            record = kind.model_validate_json(line.rstrip())
        yield record
