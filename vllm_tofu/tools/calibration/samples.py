"""What stock makes of a question, and how far other visual rows move the model from that."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import MultiModalKwargsItem

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.prompt import Prompt
from vllm_tofu.fusion.sequence import Image, Reduced
from vllm_tofu.measure.client import user_message
from vllm_tofu.measure.questions import Question
from vllm_tofu.offline import Offline
from vllm_tofu.tools.calibration import probe

LIKELIEST = 64
"""How many tokens of each of stock's distributions are kept; the rest count as one."""


@dataclass
class Comparison:
    tokens_in: int
    tokens_out: int
    divergence: float
    same_answer: bool


@dataclass
class Sample:
    prompt: Prompt
    images: list[Image]
    effects: list[Tensor]
    """For each visual row of each image, how much stock's answer leans on it."""
    answer: list[int]
    likeliest: Tensor
    probabilities: Tensor

    @classmethod
    def of(cls, engine: Offline, question: Question, max_tokens: int) -> "Sample":
        try:
            prompt = engine.render([user_message(question.parts())])
            unfused, slots = engine.reduce(prompt, tau=1, scope="image"), engine.images(prompt)
            answer = engine.answer(engine.with_rows(prompt, unfused), max_tokens)
        except (VLLMValidationError, ValueError) as error:
            raise TofuError(f"question {question.id!r}: {error}") from None
        logprobs, effect = _read(engine, prompt, unfused, answer, with_attention=True)
        columns = engine.planner.deployment.adapter.compared_columns
        images = [Image(whole.rows, whole.groups < 0, columns) for whole in unfused]
        effects = [
            effect[slot.place.offset + slot.is_embed.nonzero()[image.visual_index, 0]]
            for slot, image in zip(slots, images, strict=True)
        ]
        probabilities, likeliest = logprobs.exp().topk(LIKELIEST)
        return cls(_without_pixels(prompt), images, effects, answer, likeliest, probabilities)

    def compare(self, engine: Offline, images: list[Reduced]) -> Comparison:
        """The model reads stock's answer after `images`, so one early change is counted once."""
        images = [replace(image, rows=image.rows.cpu(), kept=image.kept.cpu()) for image in images]
        logprobs, _ = _read(engine, self.prompt, images, self.answer, with_attention=False)
        difference = self.probabilities - logprobs.gather(1, self.likeliest).exp()
        total_variation = (difference.abs().sum(1) + difference.sum(1).abs()) / 2
        return Comparison(
            tokens_in=sum(len(image.groups) for image in images),
            tokens_out=sum(len(image.rows) for image in images),
            divergence=float(total_variation.mean()),
            same_answer=torch.equal(logprobs.argmax(1), self.likeliest[:, 0]),
        )


def _without_pixels(prompt: Prompt) -> Prompt:
    """They are many times the size of the rows, and are done with."""
    items = [
        MultiModalKwargsItem({key: part for key, part in item.items() if part.field.keep_on_cpu})
        for item in prompt["mm_kwargs"]["image"]
    ]
    return prompt | {"mm_kwargs": {"image": items}}


def _read(
    engine: Offline, prompt: Prompt, images: list[Reduced], answer: list[int], with_attention: bool
) -> tuple[Tensor, Tensor]:
    prompt = engine.with_rows(prompt, images)
    prompt["prompt_token_ids"] += answer[:-1]
    engine.llm.collective_rpc(probe.begin, args=(len(answer), with_attention))
    engine.answer(prompt, max_tokens=1)
    readings = engine.llm.collective_rpc(probe.finish)
    logprobs = next(reading.logprobs for reading in readings if reading.logprobs is not None)
    return logprobs, torch.as_tensor(sum(reading.effect for reading in readings))
