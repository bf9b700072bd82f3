"""Streamed requests that no cache can answer, and when their tokens arrive."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import CHAT, RESPONSES, Client, RequestFailed, expecting
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.replay import prepared, with_length
from vllm_tofu.measure.replies import Savings, savings_of
from vllm_tofu.measure.responses import is_responses
from vllm_tofu.measure.setting import Setting
from vllm_tofu.measure.workers import run_all

COMPLETIONS = "v1/completions"
ROLE_ONLY = {"role": "assistant", "content": ""}
"""The delta that opens a chat's stream and is no token."""


@dataclass(frozen=True)
class Request:
    """Serialised ahead, so that the client's own work stays out of the timing."""

    route: str
    body: bytes


class Timing(BaseModel):
    """Times are in seconds. `sent` is on the client's clock, and `tokens` count from it."""

    sent: float
    tokens: list[float] = []
    prompt_tokens: int = 0
    tofu: Savings | None = None

    @property
    def first_token(self) -> float:
        return self.tokens[0]

    @property
    def latency(self) -> float:
        return self.tokens[-1]


def streamed(client: Client, body: Json, setting: Setting, max_tokens: int) -> Request:
    """A request that goes on past end-of-text, so that all sides decode as much."""
    body = prepared(body, client.model, setting, secrets.token_hex(16))
    body = {key: value for key, value in body.items() if key not in ("stop", "stop_token_ids")}
    body = with_length(body, max_tokens) | {"ignore_eos": True, "stream": True}
    if is_responses(body):
        return Request(RESPONSES, json.dumps(body).encode())
    body["stream_options"] = {"include_usage": True}
    return Request(CHAT if "messages" in body else COMPLETIONS, json.dumps(body).encode())


async def follow(client: Client, request: Request) -> AsyncGenerator[Timing, None]:
    """Sends the request, and yields its timing so far after each token."""
    timing = Timing(sent=time.perf_counter())
    async with aclosing(client.stream(request.route, request.body)) as events:
        async for event in events:
            with expecting("a stream of tokens"):
                arrived = _record(timing, event)
            if arrived:
                yield timing
    if not (timing.tokens and timing.prompt_tokens):
        raise RequestFailed("the response is not a complete stream of tokens")


def _record(timing: Timing, event: Json) -> bool:
    """Adds one event to `timing`, and says whether it brought a token."""
    now = time.perf_counter() - timing.sent
    response = event.get("response", event)  # The Responses route wraps it.
    if error := response.get("error"):
        raise RequestFailed(f"in mid-stream: {error['message']:.500}")
    if usage := response.get("usage"):
        timing.prompt_tokens = usage.get("prompt_tokens") or usage["input_tokens"]
    if tofu := savings_of(response):
        if any(image.cached for image in tofu.images):
            raise TofuError("the server used its cache; does a gateway drop `cache_salt`?")
        timing.tofu = tofu
    arrived = (
        any(choice.get("delta") != ROLE_ONLY for choice in event.get("choices", ()))
        or event.get("type", "").endswith(".delta")
        # A parser may hold back all of a tool call that was cut off.
        or bool(usage and not timing.tokens)
    )
    if arrived:
        timing.tokens.append(now)
    return arrived


async def send(client: Client, request: Request) -> Timing:
    *_, timing = [timing async for timing in follow(client, request)]
    return timing


async def send_all(client: Client, requests: Sequence[Request], concurrency: int) -> list[Timing]:
    """Keeps `concurrency` requests in flight until all are answered, or one fails."""
    return await run_all(requests, partial(send, client), concurrency)


def wall_time(timings: Sequence[Timing]) -> float:
    return max(t.sent + t.latency for t in timings) - min(t.sent for t in timings)
