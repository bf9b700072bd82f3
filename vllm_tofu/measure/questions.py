"""What to ask a model: a JSONL file of questions, or a folder of images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from vllm_tofu.errors import TofuError
from vllm_tofu.measure import scoring as rules
from vllm_tofu.measure.journal import digest
from vllm_tofu.measure.jsonl import Json, blaming, read_objects
from vllm_tofu.measure.numerals import numbers_in
from vllm_tofu.measure.terminal import notify

IMAGE_MARK = "<image>"
IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
DEFAULT_PROMPT = "Describe this image briefly, and quote any text in it."
JUDGE = "judge"
"""The `scoring` of an answer that only an LLM can compare with a reply."""


class Question(BaseModel):
    """One line of a questions file. Once loaded, `images` can be opened from anywhere."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    task: str = "default"
    images: tuple[Path, ...] = Field(min_length=1)
    question: str
    answer: str | None = None
    scoring: str = "exact"

    @field_validator("id", "task", "question", "answer", mode="before")
    @classmethod
    def _as_written(cls, value: object) -> object:
        return str(value) if isinstance(value, float) else value

    @field_validator("answer")
    @classmethod
    def _blank_is_absent(cls, answer: str | None) -> str | None:
        return answer if answer and answer.strip() else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scoring not in (known := [*rules.RULES, JUDGE]):
            raise ValueError(f"scoring is {self.scoring!r}; use one of {', '.join(known)}")
        if (marks := self.question.count(IMAGE_MARK)) not in (0, len(self.images)):
            raise ValueError(f"{marks} {IMAGE_MARK} marks for {len(self.images)} images")
        # Such an answer would make every reply right.
        needed = {"digits": numbers_in, "letter": rules.chosen_letter}.get(self.scoring)
        if self.answer and needed and not needed(self.answer):
            raise ValueError(f"the answer has no {self.scoring} to score by")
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

    def is_right(self, reply: str) -> bool | None:
        """None where no rule applies: there is no answer, or only a judge can tell."""
        if self.answer is None or self.scoring == JUDGE:
            return None
        return rules.RULES[self.scoring](reply, self.answer)


def load_questions(source: Path, prompt: str = DEFAULT_PROMPT) -> list[Question]:
    """Reads a JSONL file, or asks `prompt` about each image under a folder."""
    if not source.is_dir():
        return collect(_parsed(read_objects(source), source), source.parent, source)
    names = sorted(path.relative_to(source) for path in source.rglob("*"))
    images = [
        name
        for name in names
        if name.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in name.parts)
    ]
    if not images:
        raise TofuError(f"{source}: no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    return [Question(id=n.as_posix(), images=(source / n,), question=prompt) for n in images]


def _parsed(records: Iterable[tuple[int, Json]], source: Path) -> Iterator[tuple[str, Question]]:
    unused: dict[str, None] = {}
    for number, record in records:
        place = f"{source}:{number}"
        fields: Json = {}
        for key, value in record.items():
            if (name := key.strip().lower()) not in Question.model_fields:
                unused[key] = None
            elif fields.setdefault(name, value) != value:
                raise TofuError(f"{place}: {name} is given twice")
        with blaming(place):
            question = Question.model_validate(fields)
        yield place, question
    if unused:
        notify(f"{source}: not used: {', '.join(f'{key!r:.40}' for key in unused):.400}")


def collect(placed: Iterable[tuple[str, Question]], images: Path, source: Path) -> list[Question]:
    """Finds each question's files under `images`, and refuses a missing one or a repeated id."""
    questions: dict[str, Question] = {}
    for place, question in placed:
        if question.id in questions:
            raise TofuError(f"{place}: the id {question.id!r} is used twice")
        paths = tuple(images / image for image in question.images)
        for path in paths:
            if not path.is_file():
                raise TofuError(f"{place}: no image file {str(path)!r}")
        questions[question.id] = question.model_copy(update={"images": paths})
    if not questions:
        raise TofuError(f"{source}: no questions")
    return list(questions.values())


def sample(questions: list[Question], per_task: int) -> list[Question]:
    """A fixed pseudo-random choice, which every larger `per_task` contains."""
    chosen: dict[str, set[str]] = defaultdict(set)
    for question in sorted(questions, key=lambda question: digest(question.id)):
        if len(chosen[question.task]) < per_task:
            chosen[question.task].add(question.id)
    return [question for question in questions if question.id in chosen[question.task]]
