"""What a server must do alike with and without the plugin, and what its default saves."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Literal

from vllm_tofu.measure.divergence import divergence, until_parting
from vllm_tofu.measure.planting import QUESTION, Planted
from vllm_tofu.measure.reading import written_and_read
from vllm_tofu.measure.setting import STOCK, Setting, parse_setting
from vllm_tofu.tools.check.asking import Asker, Heard

OFF, UNMERGED, WITH_GAPS = map(
    parse_setting, (STOCK, "tau=1,positions=keep", "keep=0.5,positions=keep")
)
DESCRIBE, OPENING = "Describe this picture in detail.", "Here is a picture."
NOISE_FACTOR, LEAST_BOUND = 3, 0.005
"""A difference passes up to this many times stock's from itself, plus this."""


@dataclass(frozen=True)
class Finding:
    outcome: Literal["ok", "FAILED", "untested", "measured"]
    subject: str
    detail: str

    @classmethod
    def of(cls, subject: str, passed: bool, detail: str) -> "Finding":
        return cls("ok" if passed else "FAILED", subject, detail)

    def __str__(self) -> str:
        return f"{self.outcome:9}{self.subject}: {self.detail}"


@dataclass
class Checks:
    asker: Asker
    pictures: list[Planted]

    def __post_init__(self) -> None:
        self._urls = [picture.url() for picture in self.pictures]

    async def run(self) -> AsyncIterator[Finding]:
        # It refuses a server that lets no request choose, and takes the time of warming up.
        fused = await self.asker.ask(self._urls[0], DESCRIBE, WITH_GAPS)
        stock = await self._in_turn(OFF)
        again = [await self.asker.send(heard.chat) for heard in stock]
        noise = max(_apart(stock, again), _apart(stock, await self._at_once(OFF)))
        for way, ask in ("alone", self._in_turn), ("in a batch", self._at_once):
            heard = await ask(UNMERGED, half_streamed=True)
            for half, kind in enumerate(("not streamed", "streamed")):
                found = _apart(stock[half::2], heard[half::2])
                yield _within(f"τ = 1 is stock, {way}, {kind}", found, noise)
        described = await self.asker.ask(self._urls[0], DESCRIBE, OFF)
        default = await self._in_turn({})
        yield _counts([described, *stock], [fused, *default])
        yield await self._cache_hit(fused, noise)
        yield await self._positions(fused, described, noise)
        yield _savings(stock, default)
        yield self._small_print(stock, default)

    async def _in_turn(self, setting: Setting, *, half_streamed: bool = False) -> list[Heard]:
        return [await self._ask(n, setting, half_streamed) for n in range(len(self._urls))]

    async def _at_once(self, setting: Setting, *, half_streamed: bool = False) -> list[Heard]:
        asked = (self._ask(n, setting, half_streamed) for n in range(len(self._urls)))
        return await asyncio.gather(*asked)

    async def _ask(self, index: int, setting: Setting, half_streamed: bool) -> Heard:
        streamed = half_streamed and index % 2 == 1
        return await self.asker.ask(self._urls[index], QUESTION, setting, streamed=streamed)

    async def _cache_hit(self, earlier: Heard, noise: float) -> Finding:
        """After another opening, vLLM's prefix cache cannot answer in place of the rows."""
        subject, ask = "a cache hit gives the same", partial(self.asker.ask, opening=OPENING)
        hit = await ask(self._urls[0], DESCRIBE, WITH_GAPS, nonce=earlier.chat["cache_salt"])
        fused = await ask(self._urls[0], DESCRIBE, WITH_GAPS)
        if not all(image.cached for image in hit.tofu.images):
            cause = "there was none: the cache is off, or another API server answered"
            return Finding("untested", subject, cause)
        if hit.prompt_tokens != fused.prompt_tokens:
            counts = f"{hit.prompt_tokens} tokens after {fused.prompt_tokens}"
            return Finding("FAILED", subject, counts)
        return _within(subject, _apart([fused], [hit]), noise)

    async def _positions(self, fused: Heard, stock: Heard, noise: float) -> Finding:
        """Writing runs under the server's graphs and drafts, and takes its positions from another
        source than reading does. Across gaps, the two agree only if both are right."""
        subject, found = "kept positions hold while decoding", []
        if fused.tofu.positions != "keep" or fused.tofu.tokens_out == fused.tofu.tokens_in:
            return Finding("untested", subject, "this server left no gaps")
        for heard in fused, stock:
            _, written, read = await written_and_read(self.asker.client, heard.chat)
            if written.tokens != read.tokens or not written.tokens:
                return Finding("untested", subject, "the answer could not be read back")
            found.append(divergence(read.likeliest, written.likeliest))
        return _within(subject, found[0], max(found[1], noise))

    def _small_print(self, stock: list[Heard], default: list[Heard]) -> Finding:
        subject = "the default reads small print"
        read = [
            picture.number in ours.text
            for picture, theirs, ours in zip(self.pictures, stock, default, strict=True)
            if picture.number in theirs.text
        ]
        if not read:
            return Finding("untested", subject, f"stock read none of {len(stock)} labels")
        return Finding.of(subject, all(read), f"{sum(read)} of the {len(read)} that stock read")


def _apart(stock: Iterable[Heard], other: Iterable[Heard]) -> float:
    return fmean(fmean(until_parting(a.steps, b.steps)) for a, b in zip(stock, other, strict=True))


def _within(subject: str, found: float, noise: float) -> Finding:
    detail = f"divergence {found:.4f}, where stock's from itself is {noise:.4f}"
    return Finding.of(subject, found <= NOISE_FACTOR * noise + LEAST_BOUND, detail)


def _counts(stock: list[Heard], fused: list[Heard]) -> Finding:
    subject = "the counts are true"
    for theirs, ours in zip(stock, fused, strict=True):
        tofu, shorter = ours.tofu, theirs.prompt_tokens - ours.prompt_tokens
        counts = tofu.tokens_out, tofu.tokens_encoded or 0, tofu.tokens_in
        agree = shorter == tofu.tokens_in - tofu.tokens_out == theirs.tofu.tokens_in - counts[0]
        if not agree or list(counts) != sorted(counts):
            said = "{} kept, {} encoded and {} in all".format(*counts)
            return Finding("FAILED", subject, f"a prompt is {shorter} tokens shorter, with {said}")
    return Finding("ok", subject, f"{len(fused)} prompts are shorter by what they report")


def _savings(stock: list[Heard], default: list[Heard]) -> Finding:
    before, after = (sum(heard.seconds for heard in side) / len(side) for side in (stock, default))
    kept = sum(h.tofu.tokens_out for h in default) / sum(h.tofu.tokens_in for h in default)
    detail = f"{kept:.0%} of the visual tokens, and {after:.2f} s a request to stock's {before:.2f}"
    return Finding("measured", f"the default ({default[0].tofu.rule})", detail)
