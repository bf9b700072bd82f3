"""JSON Lines files of pydantic records, with errors that name the file and the line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, TypeVar

from pydantic import BaseModel, ValidationError

from vllm_tofu.errors import TofuError

MAX_LINE_CHARS = 1 << 20
Record = TypeVar("Record", bound=BaseModel)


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
    except UnicodeDecodeError:
        raise TofuError(f"{place}: not UTF-8 text; save it as UTF-8") from None


def parse_lines(file: TextIO, path: Path, kind: type[Record]) -> Iterator[tuple[str, Record]]:
    """Yields each record of an open file with its place, as `path:line`."""
    with blaming(path):
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
            place = f"{path}:{number}"
            if len(line) > MAX_LINE_CHARS:
                raise TofuError(f"{place}: a line may have at most {MAX_LINE_CHARS:,} characters")
            if line.strip():
                with blaming(place):
                    record = kind.model_validate_json(line.rstrip())
                yield place, record


def read_jsonl(path: Path, kind: type[Record]) -> Iterator[tuple[str, Record]]:
    with path.open(encoding="utf-8-sig") as file:
        yield from parse_lines(file, path, kind)
