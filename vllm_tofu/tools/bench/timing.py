"""Streamed requests that no cache can answer, and when their tokens arrive."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import Client, Part, RequestFailed, Savings, expecting, user_message
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.setting import Setting, as_xargs
from vllm_tofu.measure.workers import run_all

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
    visual_tokens_in: int = 0
    visual_tokens_out: int = 0
    encode: float = 0
    fuse: float = 0

    @property
    def first_token(self) -> float:
        return self.tokens[0]

    @property
    def latency(self) -> float:
        return self.tokens[-1]


def streamed(client: Client, route: str, max_tokens: int, **fields: object) -> Request:
    """A request for exactly `max_tokens` tokens, so that both sides decode as much."""
    body = {
        "model": client.model,
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": secrets.token_hex(16),  # Misses the prefix cache and that of fused images.
        **fields,
    }
    return Request(route, json.dumps(body).encode())


def chat(client: Client, parts: Iterable[Part], setting: Setting, max_tokens: int) -> Request:
    messages = [user_message(parts, unique=True)]
    route = "v1/chat/completions"
    return streamed(client, route, max_tokens, messages=messages, vllm_xargs=as_xargs(setting))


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
    if usage := event.get("usage"):
        timing.prompt_tokens = usage["prompt_tokens"]
    if "tofu" in event:
        tofu = Savings.model_validate(event["tofu"])
        if any(image.cached for image in tofu.images):
            raise TofuError("the server used its cache; does a gateway drop `cache_salt`?")
        timing.visual_tokens_in, timing.visual_tokens_out = tofu.tokens_in, tofu.tokens_out
        timing.encode, timing.fuse = tofu.encode_ms / 1000, tofu.fuse_ms / 1000
    arrived = any(choice.get("delta") != ROLE_ONLY for choice in event.get("choices", ()))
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
