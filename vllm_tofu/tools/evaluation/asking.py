"""Puts each question to the server under each setting, and records the replies."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.checks import check_savings, setting_failed
from vllm_tofu.measure.client import Client, RequestFailed, user_message
from vllm_tofu.measure.journal import digest
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.reading import StockAnswer
from vllm_tofu.measure.replay import at_most, prepared
from vllm_tofu.measure.setting import PRESET, STOCK
from vllm_tofu.measure.terminal import notify
from vllm_tofu.measure.workers import Attempts, for_each
from vllm_tofu.tools.evaluation.records import Answer, Measurement, Run
from vllm_tofu.tools.evaluation.smaller import matching_size, shrunk
from vllm_tofu.tools.evaluation.variants import Variant


@dataclass
class Turn:
    """One question on its way through the settings."""

    query: Query
    answers: dict[str, Answer] = field(default_factory=dict)
    stock_answer: StockAnswer | None = None


@dataclass
class Asker:
    client: Client
    run: Run
    variants: Sequence[Variant]
    answers: Attempts[Answer]
    measurements: Attempts[Measurement] | None
    """None leaves divergence out."""
    concurrency: int
    _salt: str = field(default_factory=secrets.token_hex)
    _warned: bool = False

    async def try_settings(self) -> None:
        """Tries each setting once: a bad one stops the run now, and no question pays to warm up."""
        picture = Image.radial_gradient("L").resize((2048, 512)).convert("RGB")

        def body() -> Json:
            return {"messages": [user_message([picture, "Describe this."])], "max_tokens": 2}

        async def try_setting(variant: Variant) -> None:
            size = variant.smaller.low if variant.smaller else None
            unstored = Answer(key=variant.label, id="", setting=variant.label, size=size)
            request = await self._request(body, variant, unstored)
            try:
                tofu = check_savings((await self.client.answer(request)).tofu, variant.label)
            except RequestFailed as error:
                raise setting_failed(variant.label, error) from None
            count = tofu.tokens_out if PRESET in variant.request else tofu.tokens_in
            self.run.probes[variant.label] = tofu.rule, count

        await for_each(self.variants, try_setting, 1, "Trying the settings")

    async def ask(self, queries: Sequence[Query]) -> None:
        await for_each(queries, self._ask_under_each_setting, self.concurrency, "Asking")

    async def _ask_under_each_setting(self, query: Query) -> None:
        # Settings take turns, so a change in the server's load weighs on all of them alike.
        turn = Turn(query)
        for variant in self.variants:
            key = await asyncio.to_thread(self.run.key, query, variant)
            blank = Answer(key=key, id=query.id, setting=variant.label)
            answer = await self.answers.once(blank, partial(self._answer, turn, variant))
            turn.answers[variant.label] = answer
            if self.measurements and not (answer.error or turn.answers[STOCK].error):
                measure = partial(self._measure, turn, variant)
                done = await self.measurements.once(Measurement(key=key), measure)
                if done.error and not self._warned:
                    self._warned = True
                    notify(f"No divergence for {query.id} under {variant.label}: {done.error}")

    async def _answer(self, turn: Turn, variant: Variant, answer: Answer) -> None:
        how = variant.smaller
        answer.size = how.low if how else None
        if how and how.match:
            if (target := turn.answers[how.match]).error:
                raise TofuError(f"no token count to match, since {how.match} failed")
            answer.size = await matching_size(self.client, turn.query, how, target.prompt_tokens)
        reply = await self.client.answer(await self._request(turn.query.body, variant, answer))
        tofu = check_savings(reply.tofu, variant.label)
        answer.reply, answer.tool_calls = reply.text, tuple(reply.tool_calls)
        answer.rule, answer.cut_off = tofu.rule, reply.cut_off
        answer.tokens_in, answer.tokens_out = tofu.tokens_in, tofu.tokens_out
        answer.tokens_encoded = tofu.tokens_encoded
        answer.prompt_tokens = reply.prompt_tokens
        answer.completion_tokens = reply.completion_tokens
        answer.seconds, answer.concurrency = round(reply.seconds, 4), self.concurrency

    async def _measure(self, turn: Turn, variant: Variant, measurement: Measurement) -> None:
        async def chat(under: Variant) -> Json:
            return await self._request(turn.query.chat, under, turn.answers[under.label])

        if turn.stock_answer is None:
            turn.stock_answer = await StockAnswer.to(self.client, await chat(self.variants[0]))
        if variant.label == STOCK:
            found = turn.stock_answer.noise
        else:
            found = await turn.stock_answer.divergence_of(self.client, await chat(variant))
        measurement.divergence = round(found, 6)

    async def _request(
        self, read_body: Callable[[], Json], variant: Variant, answer: Answer
    ) -> Json:
        """The first request for an answer finds every cache cold, and is the one that is timed.
        Those for its divergence share its nonce, so that the images are not encoded again."""

        def build() -> Json:
            body = read_body()
            if variant.smaller and answer.size:
                body = shrunk(body, answer.size, variant.smaller.via)
            setting, nonce = variant.for_question(answer.id).request, digest(self._salt, answer.key)
            return at_most(prepared(body, self.client.model, setting, nonce), self.run.max_tokens)

        return await asyncio.to_thread(build)


async def kv_bytes_per_token(client: Client) -> int | None:
    """From the plugin's counters. None if they are out of reach, or nothing was saved yet."""
    try:
        families = list(text_string_to_metric_families(await client.get("metrics")))
    except ValueError:
        return None
    saved, before, after = (
        sum(s.value for family in families for s in family.samples if s.name == f"tofu_{n}_total")
        for n in ("kv_bytes_saved", "visual_tokens_in", "visual_tokens_out")
    )
    return round(saved / (before - after)) if before > after else None
