"""Fuses the prompts of the offline `LLM`, and puts the report on its outputs as `.tofu`."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMClientError
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import SamplingParams

from vllm_tofu.errors import Refusal
from vllm_tofu.frontend.pipeline import Rewritten, Wishes
from vllm_tofu.frontend.positions import AnswerLength
from vllm_tofu.integration.audits import greedy_params, steps_of
from vllm_tofu.integration.front_end import FrontEnd, as_vllm_errors, outcome_of
from vllm_tofu.integration.prompts import PromptDict, RenderedPrompt
from vllm_tofu.integration.proof import ANSWER_TOKENS
from vllm_tofu.integration.startup import switched_on
from vllm_tofu.integration.state import State
from vllm_tofu.integration.utility import Call, call_blocking, unpack
from vllm_tofu.integration.workers import step_tokens
from vllm_tofu.kernels.steps import finish
from vllm_tofu.measure.divergence import Steps
from vllm_tofu.messages import Piece, Result, Status, Ticket

if TYPE_CHECKING:
    from vllm import LLM, CompletionOutput, RequestOutput
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.llm_engine import LLMEngine


class OfflineFrontEnd(FrontEnd):
    def __init__(self, engine: "LLMEngine") -> None:
        super().__init__(engine.input_processor)
        self.client = engine.engine_core
        self.reports: dict[str, dict[str, object]] = {}
        """By the id of each unfinished request."""
        self.ahead: dict[tuple[str, int], Result] = {}
        """By job key and index: what was encoded for prompts that are about to be added."""
        self.refresh()
        self.prove_now(engine)

    def prove_now(self, engine: "LLMEngine") -> None:
        async def answer(prompt: PromptDict) -> Steps:
            params = greedy_params(engine.model_config, ANSWER_TOKENS)
            return steps_of(answer_now(engine, prompt, params))

        self.is_proving = True
        try:
            finish(self.prove(_Courier(self, None), answer).__await__())
        finally:
            self.is_proving = False

    def refresh(self) -> None:
        self.hear(unpack(Status, call_blocking(self.client, [Call()])[0]))

    def run(
        self, prompt: RenderedPrompt, wishes: Wishes, params: SamplingParams | None = None
    ) -> Rewritten[RenderedPrompt]:
        # This courier blocks and never suspends, so the pipeline needs no event loop.
        return finish(self.pipeline.run(prompt, wishes, _Courier(self, params)).__await__())

    def model_of(self, lora: str | None) -> str:
        return lora or self.vllm_config.model_config.served_model_name

    def wishes(self, params: SamplingParams, lora: str | None) -> Wishes:
        choice = self.pipeline.rules.choose(self.model_of(lora), params.extra_args)
        return Wishes(choice, AnswerLength(params.min_tokens, params.max_tokens), lora)

    def missing(self, prompt: PromptDict, params: SamplingParams, lora: str | None) -> list[Piece]:
        """None for a request that will be refused: it is told why when its turn comes."""
        with suppress(Refusal, VLLMClientError, ValueError):
            if pieces := self.pipeline.plan(self.prompt(prompt), self.wishes(params, lora)).pieces:
                self.check_sampling(params)
                return pieces
        return []

    def encode(self, pieces: list[Piece]) -> dict[tuple[str, int], Result]:
        if not (unique := {piece.place: piece for piece in pieces}):
            return {}
        ticket = Ticket(uuid.uuid4().hex, blocking=True)
        try:
            replies = call_blocking(self.client, [Call((ticket, p)) for p in unique.values()])
        finally:
            call_blocking(self.client, [Call(release=ticket.name)])
        return {place: unpack(Result, reply) for place, reply in zip(unique, replies, strict=True)}


OFFLINE = State(OfflineFrontEnd)


@dataclass
class _Courier:
    front_end: OfflineFrontEnd
    params: SamplingParams | None

    async def fetch(self, pieces: list[Piece], shortest: int) -> list[Result]:
        results = self.front_end.ahead
        if any(piece.place not in results for piece in pieces):
            if self.params:
                self.front_end.check_sampling(self.params)
            results = self.front_end.encode(pieces)
        return [results[piece.place] for piece in pieces]


def answer_now(
    engine: "LLMEngine", prompt: PromptDict, params: SamplingParams
) -> "CompletionOutput":
    """`LLM.generate` would render the prompt again, and lose its images."""
    engine.add_request(uuid.uuid4().hex, prompt, params)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs[-1].outputs[0]


def start(
    original: Callable[..., None], engine: "LLMEngine", *args: object, **kwargs: object
) -> None:
    original(engine, *args, **kwargs)
    if switched_on(engine.vllm_config):
        OfflineFrontEnd(engine)


def add_requests(
    original: Callable[..., list[str]],
    llm: "LLM",
    prompts: Iterable[PromptDict],
    params: Sequence[object],
    *,
    lora_requests: "Sequence[LoRARequest | None] | None" = None,
    **kwargs: object,
) -> list[str]:
    """Reads ahead, so that a step's worth of several prompts' images makes one first trip."""
    front_end = OFFLINE.get(llm.renderer)
    if front_end is None or not all(isinstance(each, SamplingParams) for each in params):
        return original(llm, prompts, params, lora_requests=lora_requests, **kwargs)

    def encoded_in_batches() -> Iterator[PromptDict]:
        waiting, pieces = [], list[Piece]()
        for index, prompt in enumerate(prompts):
            lora = llm._resolve_mm_lora(prompt, lora_requests[index] if lora_requests else None)
            waiting.append(prompt)
            pieces += front_end.missing(prompt, params[index], lora and lora.lora_name)
            tokens = sum(piece.item.tokens for piece in pieces)
            if not 0 < tokens < step_tokens(front_end.vllm_config):
                front_end.ahead = front_end.encode(pieces)
                yield from waiting
                waiting, pieces = [], []
        front_end.ahead = front_end.encode(pieces)
        yield from waiting

    try:
        return original(llm, encoded_in_batches(), params, lora_requests=lora_requests, **kwargs)
    finally:
        front_end.ahead = {}


def add_request(
    original: Callable[..., str],
    engine: "LLMEngine",
    request_id: str,
    prompt: object,
    params: object,
    *args: object,
    **kwargs: PromptDict | None,
) -> str:
    front_end = OFFLINE.get(engine.renderer)
    if front_end is None or front_end.is_proving or not isinstance(params, SamplingParams):
        return original(engine, request_id, prompt, params, *args, **kwargs)
    if not engine.has_unfinished_requests():
        # An idle core answers at once, and vLLM's own resets are only sound on one.
        front_end.refresh()
        front_end.reports.clear()  # Those of aborted requests.

    lora = getattr(kwargs.get("lora_request"), "lora_name", None)
    metrics = front_end.pipeline.metrics.of(front_end.model_of(lora))
    concerns_us = True  # A bad setting counts.
    try:
        with as_vllm_errors():
            wishes = front_end.wishes(params, lora)
            concerns_us = False
            prompt = _rendered(engine, prompt, kwargs.get("tokenization_kwargs") or {})
            if not isinstance(prompt, dict) or not front_end.prompt(prompt).slots:
                return original(engine, request_id, prompt, params, *args, **kwargs)
            concerns_us = True
            outcome = front_end.run(front_end.prompt(prompt), wishes, params)
        internal_id = original(engine, request_id, outcome.prompt.data, params, *args, **kwargs)
    except BaseException as error:
        if concerns_us:
            metrics.count(outcome_of(error))
        raise
    metrics.record(outcome.report)
    front_end.reports[request_id] = outcome.report.as_dict()
    return internal_id


def step(
    original: Callable[..., list["RequestOutput"]], engine: "LLMEngine"
) -> list["RequestOutput"]:
    outputs = original(engine)
    if (front_end := OFFLINE.get(engine.renderer)) and (reports := front_end.reports):
        for output in outputs:
            if output.request_id in reports:
                output.tofu = (reports.pop if output.finished else reports.get)(output.request_id)
    return outputs


def _rendered(engine: "LLMEngine", prompt: object, tokenization: PromptDict) -> object:
    if not (isinstance(prompt, dict) and prompt.get("multi_modal_data")):
        return prompt
    options = engine.renderer.default_cmpl_tok_params.with_kwargs(**tokenization)
    return engine.renderer.render_cmpl([parse_model_prompt(engine.model_config, prompt)], options)[
        0
    ]
