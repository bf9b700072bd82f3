"""Fuses the prompts of vLLM's generating routes, and adds the `tofu` object to their responses.

A route's handler opens an exchange. Prompts rendered within it are fused before vLLM looks at
their length; those of other routes, such as `/tokenize`, are left as they are.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from vllm_tofu.frontend.metrics import outcome_of_status
from vllm_tofu.frontend.pipeline import Rewritten, Wishes
from vllm_tofu.frontend.positions import AnswerLength
from vllm_tofu.frontend.report import Report
from vllm_tofu.frontend.rules import Choice
from vllm_tofu.frontend.waiting import Place
from vllm_tofu.integration.exchange import Exchange, Fused, current
from vllm_tofu.integration.front_end import as_vllm_errors, outcome_of
from vllm_tofu.integration.prompts import PromptDict, RenderedPrompt
from vllm_tofu.integration.served import SERVED
from vllm_tofu.integration.workers import step_tokens
from vllm_tofu.measure.workers import run_all
from vllm_tofu.messages import Piece, Result
from vllm_tofu.settings import REQUEST_PREFIX, SettingError

if TYPE_CHECKING:
    from fastapi import Request as HttpRequest
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
    from vllm.renderers.online_renderer import OnlineRenderer

    Body: TypeAlias = ChatCompletionRequest | ResponsesRequest

_EVENT = "data: "
BATCH_STEPS = 4
"""How many steps' worth of a batch's pixels may be on their way at once."""


async def handle(
    original: Callable[..., Awaitable[object]],
    handler: "GenerateBaseServing",
    request: "Body",
    raw_request: "HttpRequest | None" = None,
    **kwargs: object,
) -> object:
    front_end = SERVED.get(handler.renderer)
    if front_end is None:
        return await original(handler, request, raw_request, **kwargs)
    await front_end.connect()
    by_priority = front_end.vllm_config.scheduler_config.policy == "priority"
    exchange = Exchange(
        front_end,
        handler,
        front_end.pipeline.metrics.of(request.model or handler.model_config.served_model_name),
        priority=handler._get_priority(request, raw_request) if by_priority else 0,
        over_http=raw_request is not None,
        top_level_settings=_top_level_settings(request, raw_request),
        salt=getattr(request, "cache_salt", None),
    )
    token = current.set(exchange)
    try:
        response = await original(handler, request, raw_request, **kwargs)
    except BaseException as error:
        exchange.leave()
        # vLLM stops its renderer at once, and its engine in the end. Neither has failed.
        stopped = front_end.closing and outcome_of(error) == "failed"
        if exchange.concerns_us:
            exchange.metrics.count("overloaded" if stopped else outcome_of(error))
        if stopped:
            with as_vllm_errors():
                exchange.check_open()
        raise
    finally:
        current.reset(token)

    if not exchange.report.images:
        return response
    if failure := getattr(response, "error", None):
        exchange.leave()
        exchange.metrics.count(outcome_of_status(failure.code))
        return response
    exchange.metrics.record(exchange.report)
    if isinstance(response, AsyncGenerator):
        return _streamed_with_report(response, exchange)
    setattr(response, "tofu", exchange.report.as_dict())  # noqa: B010
    return response


async def preprocess_chat(
    original: Callable[..., Awaitable[tuple[object, list[PromptDict]]]],
    renderer: "OnlineRenderer",
    request: "Body",
    *args: object,
    **kwargs: object,
) -> tuple[object, list[PromptDict]]:
    exchange = current.get()
    if exchange is None:
        return await original(renderer, request, *args, **kwargs)
    with as_vllm_errors():
        concerned, exchange.concerns_us = exchange.concerns_us, True  # A bad setting counts.
        wishes = _wishes(exchange, request)
        exchange.concerns_us = concerned

        conversation, (data,) = await original(renderer, request, *args, **kwargs)
    prompt = exchange.front_end.prompt(data)
    fuse = partial(_fuse, exchange, request, wishes, prompt)
    if exchange.put_off is None:
        return conversation, [exchange.accept(*await fuse())]
    exchange.put_off.append((sum(slot.item.tokens for slot in prompt.slots), fuse))
    return conversation, [data]


async def render_batch(original: Callable[..., Awaitable[object]], *args: object) -> object:
    """vLLM renders a batch's prompts one after the other. Their first trips go together."""
    exchange = current.get()
    if exchange is None:
        return await original(*args)
    exchange.put_off = []
    rendered = await original(*args)
    put_off, exchange.put_off = exchange.put_off, None
    if isinstance(rendered, tuple) and put_off:
        sizes, rest = zip(*put_off, strict=True)
        room = BATCH_STEPS * step_tokens(exchange.front_end.vllm_config)
        fused = await run_all(rest, lambda fuse: fuse(), max(room // max(*sizes, 1), 1))
        rendered[-1][:] = [exchange.accept(*each) for each in fused]
    return rendered


async def _fuse(exchange: Exchange, body: "Body", wishes: Wishes, prompt: RenderedPrompt) -> Fused:
    if not prompt.slots:
        return prompt, Rewritten(prompt, Report("off"), [])
    exchange.concerns_us = True
    with as_vllm_errors():
        courier = _Courier(exchange, body, wishes.answer, prompt.length)
        outcome = await exchange.front_end.pipeline.run(prompt, wishes, courier)
        exchange.check_open()
        if getattr(body, "use_beam_search", False):
            _limit_beams(exchange, body, outcome.prompt, wishes.answer)
    return prompt, outcome


def with_report(
    original: Callable[..., "ResponsesResponse"], *args: object, **kwargs: object
) -> "ResponsesResponse":
    """Every response of `/v1/responses` is made here, whether it is sent, streamed or stored."""
    response, exchange = original(*args, **kwargs), current.get()
    if exchange and exchange.report.images:
        response.tofu = exchange.report.as_dict()
    return response


@dataclass
class _Courier:
    exchange: Exchange
    body: "Body"
    answer: AnswerLength
    length: int

    async def fetch(self, pieces: list[Piece], shortest: int) -> list[Result]:
        front_end, body = self.exchange.front_end, self.body
        if not getattr(body, "use_beam_search", False):
            room = front_end.positions.max_length - shortest
            longest = room if self.answer.most is None else min(self.answer.most, room)
            defaults = self.exchange.handler.default_sampling_params
            front_end.check_sampling(body.to_sampling_params(longest, defaults))
        nbytes = sum(piece.item.nbytes for piece in pieces)
        place = Place(getattr(body, "n", None) or 1, self.length, nbytes)
        return await self.exchange.first_trip(pieces, place)


def _limit_beams(
    exchange: Exchange, body: "Body", prompt: RenderedPrompt, answer: AnswerLength
) -> None:
    """A beam search is a new request for each token, so its length must be settled before."""
    room = exchange.front_end.positions.answer_room(prompt.positions_taken, prompt.length, 0)
    if room:
        body.max_completion_tokens = min(answer.most or room, room)


def _wishes(exchange: Exchange, body: "Body") -> Wishes:
    front_end, asked = exchange.front_end, dict(body.vllm_xargs or {})
    for key, value in exchange.top_level_settings.items():
        if asked.setdefault(key, value) != value:
            raise SettingError(key[:64], "has one value in vllm_xargs and another beside it")
    model = body.model or front_end.vllm_config.model_config.served_model_name
    choice = front_end.pipeline.rules.choose(model, asked)
    if body.kv_transfer_params and front_end.vllm_config.kv_transfer_config:
        # Prefill and decode servers could fuse to different lengths, and they must agree.
        choice = Choice(None, preset=choice.preset)
    fields = dict(body)
    limits = (
        fields.get(key) for key in ("max_output_tokens", "max_completion_tokens", "max_tokens")
    )
    most = next((limit for limit in limits if limit is not None), None)
    lora = model if model in exchange.handler.models.lora_requests else None
    return Wishes(choice, AnswerLength(fields.get("min_tokens") or 0, most), lora)


def _top_level_settings(body: "Body", raw_request: "HttpRequest | None") -> dict[str, object]:
    """`tofu_keep` or `tofu: {keep}` beside `messages`, where `extra_body` puts them."""
    # Routes in other formats have dropped unknown fields by now, but not from the parsed JSON.
    fields = getattr(raw_request, "_json", None) or body.model_extra or {}
    table = fields["tofu"] if isinstance(fields.get("tofu"), dict) else {}
    settings = {key: value for key, value in fields.items() if key.startswith(REQUEST_PREFIX)}
    return {REQUEST_PREFIX + key: value for key, value in table.items()} | settings


async def _streamed_with_report(
    stream: AsyncGenerator[object, None], exchange: Exchange
) -> AsyncGenerator[object, None]:
    """A chat's first chunk gets the report, and its usage chunk, which has no choices."""
    current.set(exchange)  # The prompt goes to the scheduler from within the stream.
    first = True
    try:
        async with aclosing(stream):
            async for chunk in stream:
                # Parsing every chunk would cost more than the rest of the plugin.
                if isinstance(chunk, str) and ('"choices":[' if first else '"choices":[]') in chunk:
                    first, event = False, json.loads(chunk.removeprefix(_EVENT))
                    event["tofu"] = exchange.report.as_dict()
                    chunk = f"{_EVENT}{json.dumps(event, separators=(',', ':'))}\n\n"
                yield chunk
    finally:
        exchange.leave()
