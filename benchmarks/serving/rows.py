"""Each serving target, as a ratio to a baseline that takes turns with it."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from rich import box
from rich.table import Table
from rich.text import Text

from vllm_tofu.measure.client import Client, Part, user_message
from vllm_tofu.measure.setting import STOCK, Setting, parse_setting
from vllm_tofu.tools.bench import timing
from vllm_tofu.tools.bench.comparison import gaps, p99
from vllm_tofu.tools.bench.rounds import Spread, interleave
from vllm_tofu.tools.bench.timing import Request, Timing, follow, send, send_all, wall_time

FUSED = "keep=0.4"
READING = "upload, decode and resize"
"""Timed by `/tokenize`, which does all that and no more."""
ANSWER_TOKENS = 8
CONCURRENCY = 4
TEXT_USERS = 3
ENDLESS = 4000
# After a request, vLLM's worker spins for a second, and would take a core from the other server.
SETTLE_SECONDS = 1.1


class Row(BaseModel):
    what: str
    target: str = ""
    ratio: Spread
    limit: Spread | None = None
    samples: dict[str, list[float]]


def row(
    what: str,
    target: str,
    samples: dict[str, list[float]],
    limit: Spread | None = None,
) -> Row:
    """The ratio is the first of `samples` over the second."""
    above, below, *_ = samples.values()
    ratio = Spread.of_ratios(above, below)
    return Row(what=what, target=target, ratio=ratio, limit=limit, samples=samples)


def limit_of(times: dict[str, list[float]]) -> Spread:
    """The gain if fusion took away the language model's time on the dropped tokens and added
    nothing: stock's time, with the long text prompt's time replaced by the short one's."""
    rounds = zip(times[STOCK], times["long text"], times["short text"], strict=True)
    return Spread.of(stock / (stock - long + short) for stock, long, short in rounds)


def text(client: Client, length: int, max_tokens: int) -> Request:
    prompt = random.choices(range(40, 120), k=length)
    return timing.streamed(client, {"prompt": prompt}, {}, max_tokens)


def chat(client: Client, parts: Sequence[Part], setting: Setting, max_tokens: int) -> Request:
    return timing.streamed(client, {"messages": [user_message(parts)]}, setting, max_tokens)


@dataclass
class Bench:
    client: Client
    prompt: Sequence[Part]
    """Every request carries these pictures, each time as new files."""
    lengths: dict[str, int]
    """The prompt's tokens under stock and fused, for the text prompts that give the limit."""

    @classmethod
    async def warmed_up(cls, client: Client, prompt: Sequence[Part]) -> "Bench":
        bench = cls(client, prompt, {})
        for name, setting in (("long text", STOCK), ("short text", FUSED)):
            bench.lengths[name] = (await send(client, bench.request(setting, 2))).prompt_tokens
        return bench

    def request(self, side: str, max_tokens: int) -> Request:
        if side in self.lengths:
            return text(self.client, self.lengths[side], max_tokens)
        return chat(self.client, self.prompt, parse_setting(side), max_tokens)

    async def first_token(self, rounds: int, others: Sequence[str]) -> list[Row]:
        async def measure(side: str) -> Timing:
            if side != READING:
                return await send(self.client, self.request(side, 1))
            body = {"messages": [user_message(self.prompt, unique=True)]}
            sent = time.perf_counter()
            await self.client.count_tokens(body)
            return Timing(sent=sent, tokens=[time.perf_counter() - sent])

        sides = ["long text", STOCK, *others, FUSED, "short text", READING]
        found = await take_turns("First token", measure, sides, rounds)
        times = {side: [each.first_token for each in found[side]] for side in sides}
        parts = {
            "encode": [each.tofu.encode_ms / 1000 for each in found[FUSED]],
            "fuse": [each.tofu.fuse_ms / 1000 for each in found[FUSED]],
            **{side: times[side] for side in (*self.lengths, READING)},
        }
        steps = [parts[step] for step in (READING, "encode", "fuse", "short text")]
        account = {"its steps": list(map(sum, zip(*steps, strict=True))), FUSED: times[FUSED]}
        pair = {side: times[side] for side in (STOCK, FUSED)}
        model_only = {
            f"encode + {side}": [a + b for a, b in zip(parts["encode"], times[side], strict=True)]
            for side in self.lengths
        }
        rows = [
            row(f"first token sooner, {FUSED}", "95 % of the limit", pair | parts, limit_of(times)),
            row("its limit without image decoding", "", model_only),
            row("share of that first token that its steps explain", "", account),
        ]
        for side in others:
            if side == "tau=1":
                rows.append(row("time at τ = 1", "≤ 1.02", {s: times[s] for s in (side, STOCK)}))
            else:
                last = found[side][-1]
                what = f"first token sooner, {side} ({last.tofu.tokens_out} of "
                what += f"{last.tofu.tokens_in} tokens)"
                rows.append(row(what, "", {s: times[s] for s in (STOCK, side)}))
        return rows

    async def throughput(
        self, rounds: int, others: Sequence[str] = (), concurrency: int = CONCURRENCY
    ) -> list[Row]:
        async def measure(side: str) -> float:
            requests = [self.request(side, ANSWER_TOKENS) for _ in range(concurrency)]
            return wall_time(await send_all(self.client, requests, concurrency))

        sides = [STOCK, FUSED, *others, *self.lengths]
        times = await take_turns("Throughput", measure, sides, rounds)
        return [
            row(f"throughput, {FUSED}", "≥ 2, 95 % of the limit", times, limit_of(times)),
            *(row(f"throughput, {s}", "", {STOCK: times[STOCK], s: times[s]}) for s in others),
        ]

    async def capacity(self, rounds: int) -> list[Row]:
        async def measure(side: str) -> float:
            """The share of the KV cache that vLLM reports while this one request decodes."""
            async with aclosing(follow(self.client, self.request(side, ENDLESS))) as tokens:
                await anext(tokens)
                await anext(tokens)  # The gauge is set after the first token is sent.
                metrics = await self.client.get("metrics")
            [usage] = (
                family.samples[0].value
                for family in text_string_to_metric_families(metrics)
                if family.name == "vllm:kv_cache_usage_perc"
            )
            return usage

        usage = await take_turns("KV cache", measure, [STOCK, FUSED], rounds)
        limit = Spread.of([self.lengths["long text"] / self.lengths["short text"]])
        return [row(f"requests in the KV cache, {FUSED}", "≥ 2.4", usage, limit)]

    async def neighbours(self, rounds: int) -> list[Row]:
        async def measure(side: str) -> list[float]:
            """The gaps in text users' streams, from two image requests' arrival to their end."""
            requests = [self.request(side, 1) for _ in range(2)]
            streams = [
                follow(self.client, text(self.client, 32, ENDLESS)) for _ in range(TEXT_USERS)
            ]
            users = await asyncio.gather(*map(anext, streams))
            images = asyncio.create_task(send_all(self.client, requests, len(requests)))

            async def read(stream) -> None:
                async with aclosing(stream):
                    async for _ in stream:
                        if images.done():
                            return
                raise RuntimeError("a text user finished before the images did")

            await asyncio.gather(images, *map(read, streams))
            return gaps(users)

        found = await take_turns("Other users", measure, [FUSED, STOCK], rounds)
        return [
            row(
                f"other users' {name} between tokens",
                target,
                {side: [statistic(each) for each in found[side]] for side in found},
            )
            for name, target, statistic in (("p99", "≤ 1", p99), ("longest wait", "", max))
        ]

    async def against_plain(self, plain: Client, rounds: int) -> list[Row]:
        benches = {"plugin": self, "no plugin": Bench(plain, self.prompt, {})}

        async def measure(side: str) -> tuple[float, float]:
            bench, client = benches[side], benches[side].client
            await asyncio.sleep(SETTLE_SECONDS)
            words = ["Tell me about token fusion. " * 4]
            chats = [chat(client, words, {}, ANSWER_TOKENS) for _ in range(9)]
            texts = Spread.of(each.latency for each in await send_all(client, chats, 1)).median
            return texts, (await send(client, bench.request(STOCK, ANSWER_TOKENS))).latency

        await measure("no plugin")
        found = await take_turns("Against no plugin", measure, benches, rounds)
        return [
            row(what, "≤ 1.01", {side: [each[index] for each in found[side]] for side in found})
            for index, what in enumerate(("time of a text-only request", 'time with "off"'))
        ]


async def take_turns(
    title: str, measure: Callable[[str], Awaitable], sides: Iterable[str], rounds: int
) -> dict[str, list]:
    def in_any_round(side: str, number: int) -> Awaitable:
        return measure(side)

    return await interleave(title, {side: partial(in_any_round, side) for side in sides}, rounds)


def table(rows: list[Row]) -> Table:
    result = Table("what", "ratio", "limit", "target", box=box.SIMPLE_HEAD)
    for row in rows:
        limit = f"{row.limit:.2f}" if row.limit else ""
        result.add_row(
            *map(Text, (row.what, f"{row.ratio:.3f} {row.ratio.kind}", limit, row.target))
        )
    return result
