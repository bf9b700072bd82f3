"""Reads any input that the commands accept."""

from collections.abc import Sequence
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.files import page_by_page, whole
from vllm_tofu.measure.jsonl import read_objects
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.questions import DEFAULT_PROMPT, load_questions
from vllm_tofu.measure.sampling import sample
from vllm_tofu.measure.spreadsheet import is_spreadsheet
from vllm_tofu.measure.traffic import holds_request, load_traffic


def is_log(source: Path) -> bool:
    """The first line that is a question or a request decides."""
    if source.is_fifo():
        raise TofuError(f"{source}: a pipe cannot be read twice; give a file, which may be gzipped")
    if source.is_dir() or is_spreadsheet(source):
        return False
    for _, record in read_objects(source):
        if {"images", "image"} & {key.strip().lower() for key in record}:
            return False
        if holds_request(record):
            return True
    return False


def load_queries(
    source: Path, prompt: str = DEFAULT_PROMPT, limit: int | None = None
) -> Sequence[Query]:
    """From a folder, whose files are asked `prompt`, a questions file, a batch file or a log.

    `limit` takes a fixed sample of that many of each task.
    """
    if is_log(source):
        return load_traffic(source, limit)
    questions = load_questions(source, prompt)
    if source.is_dir():
        return sample((query for each in questions for query in page_by_page(each)), limit)
    return [whole(question) for question in sample(questions, limit)]
