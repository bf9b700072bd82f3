"""Queries about images, videos and PDFs on disk."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vllm_tofu.measure.client import Part, user_message
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.pdf import is_pdf, page_numbers, render_page
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.questions import Question


@dataclass(frozen=True, eq=False)
class FileQuery(Query):
    question: Question
    page: int | None
    """The one page of its PDF that is sent. None sends them all."""

    def body(self) -> Json:
        parts = [shown for part in self.question.parts() for shown in self._shown(part)]
        system = self.question.system
        opening = [{"role": "system", "content": system}] if system else []
        return {"messages": [*opening, user_message(parts)]}

    def _shown(self, part: str | Path) -> list[Part]:
        if isinstance(part, str) or not is_pdf(part):
            return [part]
        numbers = [self.page] if self.page else page_numbers(part)
        return [render_page(part, number) for number in numbers]

    def identity(self) -> object:
        asked = [self.id, self.text, [_file_digest(path) for path in self.question.images]]
        return [*asked, self.question.system] if self.question.system else asked


def whole(question: Question) -> FileQuery:
    images = sum(len(page_numbers(path)) if is_pdf(path) else 1 for path in question.images)
    return FileQuery(
        question.id, question.task, question.question, question, images, question, page=None
    )


def page_by_page(question: Question) -> Iterator[FileQuery]:
    """For a folder's question, which has one file. A long PDF would fit in no prompt."""
    [path] = question.images
    if not is_pdf(path):
        yield whole(question)
        return
    for page in page_numbers(path):
        name = f"{question.id}#page={page}"
        yield FileQuery(name, question.task, question.question, question, 1, question, page)


def _file_digest(path: Path) -> str:
    status = path.stat()
    return _digest_once(path, status.st_mtime_ns, status.st_size)


@cache
def _digest_once(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
