"""Questions about files: from a JSONL or CSV file, or one for each file of a folder."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import VIDEO_TYPES
from vllm_tofu.measure.expected import Expected
from vllm_tofu.measure.jsonl import Json, blaming, read_objects
from vllm_tofu.measure.sampling import sample as sample
from vllm_tofu.measure.spreadsheet import is_spreadsheet, read_rows
from vllm_tofu.measure.terminal import notify

IMAGE_MARK = "<image>"
IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SUFFIXES = {*IMAGE_SUFFIXES, *VIDEO_TYPES, ".pdf"}
MAX_PATH_CHARS = 1024  # A data URL in a path's place must not be printed whole.
DEFAULT_PROMPT = "Describe this image briefly, and quote any text in it."


class Question(Expected):
    """One line of a questions file. Once loaded, `images` can be opened from anywhere."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    task: str = "default"
    images: tuple[Path, ...]
    question: str
    system: str | None = None

    @field_validator("id", "task", "question", mode="before")
    @classmethod
    def _as_written(cls, value: object) -> object:
        return str(value) if isinstance(value, float) else value

    @field_validator("images", mode="before")
    @classmethod
    def _as_paths(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        if not names:
            raise ValueError("name at least one file")
        if not isinstance(names, list):
            return names
        return [name.replace("\\", "/") if isinstance(name, str) else name for name in names]

    @model_validator(mode="after")
    def _check_marks(self) -> Self:
        if (marks := self.question.count(IMAGE_MARK)) not in (0, len(self.images)):
            raise ValueError(f"{marks} {IMAGE_MARK} marks for {len(self.images)} images")
        return self

    def parts(self) -> list[str | Path]:
        """The prompt in order: each image at its `<image>` mark, or all before the text."""
        first, *rest = self.question.split(IMAGE_MARK)
        if not rest:
            return [*self.images, first]
        parts: list[str | Path] = [first]
        for image, text in zip(self.images, rest, strict=True):
            parts += [image, text]
        return [part for part in parts if part != ""]


def load_questions(source: Path, prompt: str = DEFAULT_PROMPT) -> list[Question]:
    """Reads a JSONL or CSV file, or asks `prompt` about each file under a folder."""
    if source.is_dir():
        return [
            Question(id=name.as_posix(), images=(source / name,), question=prompt)
            for name in _usable_files(source)
        ]
    records = read_rows(source) if is_spreadsheet(source) else read_objects(source)
    return collect(_parsed(records, source), source.parent, source)


def _usable_files(folder: Path) -> list[Path]:
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    if not (usable := [name for name in names if name.suffix.lower() in SUFFIXES]):
        raise TofuError(f"{folder}: no images, videos or PDFs ({', '.join(sorted(SUFFIXES))})")
    kinds = Counter(name.suffix.lower() or "with no suffix" for name in names)
    if others := [f"{count} {kind}" for kind, count in kinds.items() if kind not in SUFFIXES]:
        notify(f"{folder}: files passed over: {', '.join(others):.400}")
    return usable


def _parsed(records: Iterable[tuple[int, Json]], source: Path) -> Iterator[tuple[str, Question]]:
    unused: dict[str, None] = {}
    for number, record in records:
        place = f"{source}:{number}"
        fields: Json = {}
        for key, value in record.items():
            name = key.strip().lower()
            name = "images" if name == "image" else name
            if name not in Question.model_fields:
                unused[key] = None
            elif value is not None and fields.setdefault(name, value) != value:
                raise TofuError(f"{place}: {name} is given twice")
        with blaming(place):
            question = Question.model_validate({"id": f"line-{number}"} | fields)
        yield place, question
    if unused:
        notify(f"{source}: not used: {', '.join(f'{key!r:.40}' for key in unused):.400}")


def collect(placed: Iterable[tuple[str, Question]], images: Path, source: Path) -> list[Question]:
    """Finds each question's files under `images`, and refuses a missing one or a repeated id."""
    questions: dict[str, Question] = {}
    for place, question in placed:
        if question.id in questions:
            raise TofuError(f"{place}: the id {question.id!r:.80} is used twice")
        paths = tuple(images / image for image in question.images)
        for path in paths:
            if len(str(path)) > MAX_PATH_CHARS or not path.is_file():
                raise TofuError(f"{place}: no image file {str(path)!r:.200}")
        questions[question.id] = question.model_copy(update={"images": paths})
    if not questions:
        raise TofuError(f"{source}: no questions")
    return list(questions.values())
