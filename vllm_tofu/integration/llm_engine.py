"""Fuses the prompts of the offline `LLM`, and puts the report on its outputs as `.tofu`."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import SamplingParams

from vllm_tofu.frontend.pipeline import Rewritten, Wishes
from vllm_tofu.frontend.positions import AnswerLength
from vllm_tofu.integration.audits import greedy_params, steps_of
from vllm_tofu.integration.front_end import FrontEnd, as_vllm_errors, outcome_of
from vllm_tofu.integration.prompts import PromptDict, RenderedPrompt
from vllm_tofu.integration.proof import ANSWER_TOKENS
from vllm_tofu.integration.startup import switched_on
from vllm_tofu.integration.state import State
from vllm_tofu.integration.utility import Call, call_blocking, unpack
from vllm_tofu.kernels.steps import finish
from vllm_tofu.measure.divergence import Steps
from vllm_tofu.messages import Piece, Result, Status, Ticket

if TYPE_CHECKING:
    from vllm import CompletionOutput, RequestOutput
    from vllm.v1.engine.llm_engine import LLMEngine


class OfflineFrontEnd(FrontEnd):
    def __init__(self, engine: "LLMEngine") -> None:
        super().__init__(engine.input_processor)
        self.client = engine.engine_core
        self.reports: dict[str, dict[str, object]] = {}
        """By the id of each unfinished request."""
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


OFFLINE = State(OfflineFrontEnd)


@dataclass
class _Courier:
    front_end: OfflineFrontEnd
    params: SamplingParams | None

    async def fetch(self, pieces: list[Piece], shortest: int) -> list[Result]:
        if self.params:
            self.front_end.check_sampling(self.params)
        client, ticket = self.front_end.client, Ticket(uuid.uuid4().hex, blocking=True)
        try:
            replies = call_blocking(client, [Call(submit=(ticket, piece)) for piece in pieces])
        finally:
            call_blocking(client, [Call(release=ticket.name)])
        return [unpack(Result, reply) for reply in replies]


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
    model = lora or engine.model_config.served_model_name
    metrics, concerns_us = front_end.pipeline.metrics.of(model), True  # A bad setting counts.
    try:
        with as_vllm_errors():
            choice = front_end.pipeline.rules.choose(model, params.extra_args)
            concerns_us = False
            prompt = _rendered(engine, prompt, kwargs.get("tokenization_kwargs") or {})
            if not isinstance(prompt, dict) or not front_end.prompt(prompt).slots:
                return original(engine, request_id, prompt, params, *args, **kwargs)
            concerns_us = True
            wishes = Wishes(choice, AnswerLength(params.min_tokens, params.max_tokens), lora)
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
