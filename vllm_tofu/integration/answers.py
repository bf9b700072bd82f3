"""What happens once a request with images has its answer: it is timed, and may be audited."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import Context
from typing import TYPE_CHECKING

from vllm_tofu.frontend.audit import ANSWER_TOKENS, AuditCase
from vllm_tofu.integration.exchange import Exchange, current
from vllm_tofu.integration.prompts import PromptDict

if TYPE_CHECKING:
    from vllm import RequestOutput
    from vllm.v1.engine.async_llm import AsyncLLM

Outputs = AsyncGenerator["RequestOutput", None]


def generate(
    original: Callable[..., Outputs],
    engine: "AsyncLLM",
    prompt: PromptDict,
    *args: object,
    **kwargs: object,
) -> Outputs:
    outputs, exchange = original(engine, prompt, *args, **kwargs), current.get()
    if exchange is None or id(prompt) not in exchange.prompts:
        return outputs
    return _watched(outputs, exchange, prompt, kwargs.get("lora_request"))


async def _watched(
    outputs: Outputs, exchange: Exchange, prompt: PromptDict, lora: object
) -> Outputs:
    (_, unreduced), tokens = exchange.prompts.pop(id(prompt)), ANSWER_TOKENS
    async with aclosing(outputs):
        async for output in outputs:
            if output.finished and (stats := output.metrics):  # There are none if vLLM logs none.
                tokens = stats.num_generation_tokens
                exchange.metrics.record_answer(
                    stats.first_token_latency, time.time() - stats.arrival_time, tokens
                )
            yield output
    if unreduced:
        front_end = exchange.front_end
        case = AuditCase(
            front_end.audits.greedy(unreduced.data, lora),
            front_end.audits.greedy(prompt, lora),
            tokens,
            sum(slot.item.nbytes for slot in unreduced.slots),
            exchange.metrics,
        )
        # The audit's own requests belong to no exchange.
        Context().run(front_end.auditor.offer, case)
