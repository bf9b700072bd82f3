"""The audit's requests to the engine, and its view of the engine's load."""

import uuid
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import proxy

from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_tofu.frontend.audit import Greedy
from vllm_tofu.integration.prompts import PromptDict
from vllm_tofu.measure.divergence import Steps

if TYPE_CHECKING:
    from vllm import CompletionOutput
    from vllm.config import ModelConfig
    from vllm.v1.engine.async_llm import AsyncLLM

LIKELIEST = 20
LOWEST_PRIORITY = 2**31 - 1
PREFIX = "tofu-audit-"


def greedy_params(model: "ModelConfig", length: int) -> SamplingParams:
    return SamplingParams(
        temperature=0,
        max_tokens=length,
        logprobs=LIKELIEST if model.max_logprobs < 0 else min(LIKELIEST, model.max_logprobs),
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def steps_of(answer: "CompletionOutput") -> Steps:
    steps = [{token: entry.logprob for token, entry in step.items()} for step in answer.logprobs]
    return list(zip(answer.token_ids, steps, strict=True))


@dataclass
class AuditRequests:
    engine: "AsyncLLM"

    def __post_init__(self) -> None:
        self.engine = proxy(self.engine)  # It shuts down when its last user lets go of it.
        self._name: str | None = None

    def greedy(self, prompt: PromptDict, lora: object) -> Greedy:
        """The prompt keeps its `cache_salt`. Nothing is turned into text."""

        async def continued(start: list[int], length: int) -> Steps:
            params = greedy_params(self.engine.model_config, length)
            longer = prompt | {"prompt_token_ids": prompt["prompt_token_ids"] + start}
            longer.pop("arrival_time", None)
            self._name = PREFIX + uuid.uuid4().hex
            outputs = self.engine.generate(
                longer, params, self._name, lora_request=lora, priority=LOWEST_PRIORITY
            )
            try:
                async with aclosing(outputs):
                    (answer,) = [output async for output in outputs][-1].outputs
            finally:
                self._name = None
            if answer.finish_reason not in ("stop", "length") or not answer.token_ids:
                raise InterruptedError
            return steps_of(answer)

        return continued

    def own_share(self) -> tuple[int, int]:
        """Its unfinished requests and its tokens before their prefill: no limit counts them."""
        outputs = self.engine.output_processor
        states = [
            outputs.request_states[id_] for id_ in outputs.external_req_ids.get(self._name, ())
        ]
        return len(states), sum(state.prompt_len for state in states if state.is_prefilling)

    def is_quiet(self) -> bool:
        return not self.engine.get_num_queued_tokens()

    def is_busy(self) -> bool:
        config, engines = self.engine.scheduler_config, len(self.engine.engine_core.core_engines)
        # Its own prefill would take each step's tokens before a newcomer got any.
        allowed = 0 if self.own_share()[1] else engines * config.max_num_batched_tokens
        return (
            self.engine.get_num_queued_tokens() > allowed
            or self.engine.get_num_unfinished_requests() >= engines * config.max_num_seqs
        )
