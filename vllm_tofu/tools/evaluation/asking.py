"""Puts each question to the server under each setting, and records the replies."""

import asyncio
import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import Client, Part, Reply, RequestFailed, Savings, user_message
from vllm_tofu.measure.journal import Stored, digest
from vllm_tofu.measure.questions import Question
from vllm_tofu.measure.setting import STOCK, as_xargs
from vllm_tofu.measure.workers import Attempt, Attempts, for_each
from vllm_tofu.tools.evaluation.smaller import matching_size, shrink
from vllm_tofu.tools.evaluation.variants import Variant


class Answer(Attempt):
    id: str
    setting: str
    reply: str = ""
    rule: str = ""
    tokens_in: int = 0
    tokens_out: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    size: int | None = None
    seconds: float = 0
    concurrency: int = 1


class Run(Stored):
    """What the replies depend on, beside the questions."""

    model: str
    max_tokens: int
    probes: dict[str, tuple[str, int]]
    """For each setting, the rule that the server applied to a test picture, and that picture's
    token count: another profile or resolution changes them, so its replies are kept apart."""
    kv_bytes_per_token: int | None = None

    def key(self, question: Question, variant: Variant) -> str:
        match = variant.smaller and variant.smaller.match
        probes = [self.probes.get(label) for label in (STOCK, variant.label, match) if label]
        asked = question.id, question.question, [_file_digest(path) for path in question.images]
        return digest(self.model, self.max_tokens, variant.label, probes, asked)


def _file_digest(path: Path) -> str:
    status = path.stat()
    return _digest_once(path, status.st_mtime_ns, status.st_size)


@cache
def _digest_once(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Asker:
    client: Client
    run: Run
    variants: Sequence[Variant]
    attempts: Attempts[Answer]
    concurrency: int

    async def try_settings(self) -> None:
        """Tries each setting once: a bad one stops the run now, and no question pays to warm up."""
        picture = Image.radial_gradient("L").resize((2048, 512)).convert("RGB")

        async def try_setting(variant: Variant) -> None:
            size = variant.smaller.low if variant.smaller else None
            try:
                _, tofu = await self._request(
                    [picture, "Describe this."], variant.for_question(""), size, 2
                )
            except RequestFailed as error:
                raise TofuError(f"the setting {variant.label} failed: {error}") from None
            self.run.probes[variant.label] = tofu.rule, tofu.tokens_in

        await for_each(self.variants, try_setting, 1, "Trying the settings")

    async def ask(self, questions: Sequence[Question]) -> None:
        await for_each(questions, self._ask_under_each_setting, self.concurrency, "Asking")

    async def _ask_under_each_setting(self, question: Question) -> None:
        # Settings take turns, so a change in the server's load weighs on all of them alike.
        answers: dict[str, Answer] = {}
        for variant in self.variants:
            key = await asyncio.to_thread(self.run.key, question, variant)
            blank = Answer(key=key, id=question.id, setting=variant.label)
            fill = partial(self._fill, question, variant.for_question(question.id), answers)
            answers[variant.label] = await self.attempts.once(blank, fill)

    async def _fill(
        self, question: Question, variant: Variant, earlier: dict[str, Answer], answer: Answer
    ) -> None:
        parts, how = question.parts(), variant.smaller
        answer.size = how.low if how else None
        if how and how.match:
            if (target := earlier[how.match]).error:
                raise TofuError(f"no token count to match, since {how.match} failed")
            answer.size = await matching_size(self.client, parts, how, target.prompt_tokens)
        reply, tofu = await self._request(parts, variant, answer.size, self.run.max_tokens)
        answer.reply, answer.rule = reply.text, tofu.rule
        answer.tokens_in, answer.tokens_out = tofu.tokens_in, tofu.tokens_out
        answer.prompt_tokens, answer.completion_tokens = (
            reply.prompt_tokens,
            reply.completion_tokens,
        )
        answer.seconds, answer.concurrency = round(reply.seconds, 4), self.concurrency

    async def _request(
        self, parts: Sequence[Part], variant: Variant, size: int | None, max_tokens: int
    ) -> tuple[Reply, Savings]:
        extra: dict[str, object] = {}
        if variant.smaller and size:
            parts, extra = await asyncio.to_thread(shrink, parts, size, variant.smaller.via)
        # The unique bytes and the salt keep every cache cold, for stock and for fusion alike.
        reply = await self.client.chat(
            [await asyncio.to_thread(user_message, parts, unique=True)],
            cache_salt=uuid.uuid4().hex,
            max_tokens=max_tokens,
            vllm_xargs=as_xargs(variant.request),
            **extra,
        )
        if reply.tofu is None:
            raise RequestFailed("no `tofu` in the response: serve with --plugin tofu", 200)
        return reply, reply.tofu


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
