"""What calibration asks: the operator's questions, and its own about the same images.

Short questions flatter a profile, and a learned skip loses what its data lacked.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from vllm_tofu.measure import planting
from vllm_tofu.measure.attachments import attachments
from vllm_tofu.measure.client import user_message
from vllm_tofu.measure.journal import digest
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.tools.calibration.split import Group

DESCRIPTIONS, SMALL_PRINT = "long descriptions", "planted small print"
DESCRIBE, DESCRIPTION_TOKENS = "Describe this in detail.", 48
PLANT_EVERY = 3
"""A planted picture is a new one to encode."""
RENDERED_FIELDS = ("tools", "chat_template_kwargs", "mm_processor_kwargs")


@dataclass(frozen=True)
class Sample:
    id: str
    task: str
    chat: Callable[[], Json]
    """Makes the request. Its pictures are too large to hold."""
    max_tokens: int
    number: str | None = None
    """On its planted label."""
    options: Json = field(default_factory=dict)
    """`mm_processor_kwargs`, in place of the request's."""

    def request(self) -> Json:
        """The arguments with which it is rendered."""
        chat = self.chat() | ({"mm_processor_kwargs": self.options} if self.options else {})
        return {key: chat[key] for key in ("messages", *RENDERED_FIELDS) if key in chat}

    @cached_property
    def key(self) -> str:
        return digest(self.request(), self.max_tokens)


def samples_of(group: Group, index: int, max_tokens: int) -> list[Sample]:
    first = group[0]
    samples = [Sample(query.id, query.task, query.chat, max_tokens) for query in group]

    def describe() -> Json:
        parts = [attachments(first.chat())[0].part, {"type": "text", "text": DESCRIBE}]
        return {"messages": [{"role": "user", "content": parts}]}

    samples.append(Sample(first.id, DESCRIPTIONS, describe, max(max_tokens, DESCRIPTION_TOKENS)))
    if index % PLANT_EVERY == 0 and (image := attachments(first.chat())[0]).is_inline_image:
        planted = planting.plant(image.picture(), image.digest())
        # As a JPEG it is small enough to hold, and need not be drawn again.
        message = user_message([planting.QUESTION])
        message["content"].insert(0, {"type": "image_url", "image_url": {"url": planted.url()}})
        samples.append(
            Sample(first.id, SMALL_PRINT, lambda: {"messages": [message]}, 12, planted.number)
        )
    return samples
