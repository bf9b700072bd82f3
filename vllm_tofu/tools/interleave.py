"""The nine in-domain tasks of LLaVA-Interleave Bench (Li et al.), from its published layout."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, Field, InstanceOf, TypeAdapter

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.expected import JUDGE
from vllm_tofu.measure.jsonl import WrittenNumber, blaming, parse_json
from vllm_tofu.measure.questions import Question, collect

INDEX = "multi_image_in_domain.json"
MAX_INDEX_BYTES = 1 << 28
TASKS = {
    "Spot the Difference": ["Spot-the-Diff", "Birds-to-Words", "CLEVR-Change"],
    "Image Edit Instruction": ["IEdit", "HQ-Edit", "MagicBrush"],
    "Visual Story Telling": ["AESOP", "FlintstonesSV", "PororoSV", "VIST"],
    "Visual Cloze": ["COMICS_Dialogue", "RecipeQA_VisualCloze"],
    "Text-rich VQA": ["WebQA", "TQA", "OCR-VQA", "DocVQA"],
    "Multi-image VQA": [
        "MIT-States_StateCoherence",
        "MIT-States_PropertyCoherence",
        "VISION",
        "RecipeQA_ImageCoherence",
    ],
    "Puzzle": ["RAVEN"],
    "NLVR2": ["NLVR2_Mantis"],
    "Q-Bench": ["QBench"],
}
_TASK_OF = {dataset: task for task, datasets in TASKS.items() for dataset in datasets}


class Metadata(BaseModel):
    dataset: str
    question_type: str


class Utterance(BaseModel):
    value: str | InstanceOf[WrittenNumber] | int


class IndexEntry(BaseModel):
    image: tuple[Path, ...]
    conversations: list[Utterance] = Field(min_length=2)
    metadata: Metadata


def load_interleave(source: Path) -> list[Question]:
    """`source` is the benchmark's folder, or the index in it."""
    index = source / INDEX if source.is_dir() else source
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise TofuError(f"{index}: larger than {MAX_INDEX_BYTES >> 20} MiB")
    with blaming(index):
        samples = TypeAdapter(list[IndexEntry]).validate_python(
            parse_json(index.read_text(encoding="utf-8-sig"))
        )
    questions = collect(_questions(samples, index), index.parent, index)
    return sorted(questions, key=lambda question: list(TASKS).index(question.task))


def _questions(samples: list[IndexEntry], index: Path) -> Iterator[tuple[str, Question]]:
    for number, sample in enumerate(samples):
        place, dataset = f"{index}: sample {number}", sample.metadata.dataset
        if dataset not in _TASK_OF:
            raise TofuError(f"{place}: {dataset!r} is in none of the nine in-domain tasks")
        with blaming(place):
            question = Question(
                # The place in the index, since nothing promises that `sample_id` is unique.
                id=f"{dataset}-{number}",
                task=_TASK_OF[dataset],
                images=sample.image,
                question=str(sample.conversations[0].value),
                answer=str(sample.conversations[1].value),
                scoring=JUDGE if sample.metadata.question_type == "open-ended" else "exact",
            )
        yield place, question
