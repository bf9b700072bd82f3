"""What stock makes of a question, and how far other visual rows move the model from that."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_tofu.errors import TofuError
from vllm_tofu.integration.offline import Offline, without_pixels
from vllm_tofu.integration.prompts import RenderedPrompt
from vllm_tofu.measure.client import user_message
from vllm_tofu.measure.questions import Question
from vllm_tofu.rows import DROPPED, Encoded, Reduced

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
    prompt: RenderedPrompt
    images: list[Encoded]
    effects: list[Tensor]
    """For each visual row of each image, how much stock's answer leans on it."""
    answer: list[int]
    likeliest: Tensor
    probabilities: Tensor

    @classmethod
    def of(cls, engine: Offline, question: Question, max_tokens: int) -> "Sample":
        try:
            prompt = engine.render([user_message(question.parts())])
            unfused = engine.reduce(prompt, tau=1, scope="image")
            stock = engine.with_rows(prompt, unfused)
            answer = engine.answer(stock, max_tokens)
        except ValueError as error:
            raise TofuError(f"question {question.id!r}: {error}") from None
        reading = engine.read(stock, answer, with_attention=True)
        columns = engine.adapter.compared_columns
        images = [Encoded(whole.rows, whole.groups == DROPPED, columns) for whole in unfused]
        effects = [
            reading.effect[offsets[image.visual_index]]
            for offsets, image in zip(prompt.row_offsets(), images, strict=True)
        ]
        probabilities, likeliest = reading.logprobs.exp().topk(LIKELIEST)
        return cls(without_pixels(prompt), images, effects, answer, likeliest, probabilities)

    def compare(self, engine: Offline, images: list[Reduced]) -> Comparison:
        """The model reads stock's answer after `images`, so one early change is counted once."""
        prompt = engine.with_rows(self.prompt, [image.cpu() for image in images])
        logprobs = engine.read(prompt, self.answer).logprobs
        difference = self.probabilities - logprobs.gather(1, self.likeliest).exp()
        total_variation = (difference.abs().sum(1) + difference.sum(1).abs()) / 2
        return Comparison(
            tokens_in=sum(len(image.groups) for image in images),
            tokens_out=sum(len(image.rows) for image in images),
            divergence=float(total_variation.mean()),
            same_answer=torch.equal(logprobs.argmax(1), self.likeliest[:, 0]),
        )
