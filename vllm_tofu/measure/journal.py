"""Finished work on disk, so that an interrupted run neither loses nor repeats it."""

import fcntl
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Generic, Literal, TypeVar

from pydantic import BaseModel

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.jsonl import read_jsonl


class Stored(BaseModel):
    """Anything that is written to a file."""

    format: Literal[1] = 1


class Entry(Stored):
    key: str
    """A `digest` of everything on which the work depends."""


E = TypeVar("E", bound=Entry)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Journal(Generic[E]):
    """An append-only file of entries, of which the last for each key counts."""

    def __init__(self, file: BinaryIO, entries: Iterable[E]) -> None:
        self._file = file
        self._entries = {entry.key: entry for entry in entries}

    def get(self, key: str) -> E | None:
        return self._entries.get(key)

    def add(self, entry: E) -> E:
        self._file.write(entry.model_dump_json().encode() + b"\n")
        self._file.flush()
        self._entries[entry.key] = entry
        return entry


@contextmanager
def open_journal(path: Path, kind: type[E]) -> Iterator[Journal[E]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TofuError(f"{path}: another run is using it") from None
        file.seek(0)
        # A killed run can leave half a line.
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        yield Journal(file, read_jsonl(path, kind))


def write_whole(path: Path, text: str) -> None:
    """Replaces a file in one step, so that an interruption leaves the old one."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def write_jsonl(path: Path, records: Iterable[BaseModel]) -> None:
    write_whole(path, "".join(record.model_dump_json() + "\n" for record in records))
