"""One greedy question about one picture, with all that the checks compare."""

import json
import math
import secrets
import time
from dataclasses import dataclass

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.checks import check_savings
from vllm_tofu.measure.client import CHAT, Client, RequestFailed, expecting
from vllm_tofu.measure.divergence import Steps
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.reading import WITH_LOGPROBS, steps_in
from vllm_tofu.measure.replay import prepared
from vllm_tofu.measure.replies import Savings, from_chat
from vllm_tofu.measure.setting import Setting, format_setting

ANSWER_TOKENS = 16


class CannotCheck(TofuError):
    """The server is set up in a way that hides what is compared. That is no fault of its own."""


@dataclass(frozen=True)
class Heard:
    chat: Json
    """As it was sent. Sent again, it finds the server's caches warm."""
    text: str
    steps: Steps
    prompt_tokens: int
    tofu: Savings
    seconds: float


@dataclass
class Asker:
    client: Client

    async def ask(
        self,
        url: str,
        text: str,
        setting: Setting,
        *,
        streamed: bool = False,
        opening: str = "",
        nonce: str = "",
    ) -> Heard:
        """Every cache is cold, unless an earlier request had this `nonce`."""
        picture = {"type": "image_url", "image_url": {"url": url}}
        before, after = ([{"type": "text", "text": said}] * bool(said) for said in (opening, text))
        message = {"role": "user", "content": [*before, picture, *after]}
        body: Json = {"messages": [message], "max_tokens": ANSWER_TOKENS}
        chat = prepared(body, self.client.model, setting, nonce or secrets.token_hex(16))
        try:
            return await self.send(chat, streamed=streamed)
        except RequestFailed as error:
            if "is not allowed here" in str(error):
                raise CannotCheck(
                    "the server's `allow` must have tau, keep and positions"
                ) from None
            label = format_setting(setting) or "no setting"
            raise TofuError(f"a request with {label} failed: {error}") from None

    async def send(self, chat: Json, *, streamed: bool = False) -> Heard:
        started, post = time.perf_counter(), self._stream if streamed else self.client.post_json
        response = await post(CHAT, chat | WITH_LOGPROBS)
        with expecting("a chat completion with log-probabilities"):
            reply = from_chat(response, time.perf_counter() - started)
            steps = steps_in(response)
        likeliest = steps[0][1].values()
        if max(likeliest) > 0 or sum(map(math.exp, likeliest)) > 1.01:
            raise CannotCheck("the server gives logits: start it without --logprobs-mode")
        tofu = check_savings(reply.tofu, "")
        return Heard(chat, reply.text, steps, reply.prompt_tokens, tofu, reply.seconds)

    async def _stream(self, route: str, chat: Json) -> Json:
        """Its events, joined into the response that it would otherwise have got."""
        body = chat | {"stream": True, "stream_options": {"include_usage": True}}
        events = [event async for event in self.client.stream(route, json.dumps(body).encode())]
        with expecting("a stream of tokens"):
            choices = [choice for event in events for choice in event["choices"]]
            text = "".join(choice["delta"].get("content") or "" for choice in choices)
            tokens = [t for c in choices if c.get("logprobs") for t in c["logprobs"]["content"]]
            joined = {"message": {"content": text}, "logprobs": {"content": tokens}}
            return {key: value for event in events for key, value in event.items() if value} | {
                "choices": [joined]
            }
