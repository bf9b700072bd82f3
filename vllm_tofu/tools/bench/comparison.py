"""The same requests under stock and under each setting, alone and under load."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean, median

import numpy as np
from pydantic import BaseModel

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.attachments import attachments
from vllm_tofu.measure.checks import check_savings, setting_failed
from vllm_tofu.measure.client import Client, RequestFailed
from vllm_tofu.measure.journal import Stored
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.setting import STOCK, Setting, format_setting, parse_setting
from vllm_tofu.tools.bench.rounds import Spread, interleave
from vllm_tofu.tools.bench.timing import Timing, send_all, streamed, wall_time

ReadBody = Callable[[], Json]


class Load(BaseModel):
    rounds: int
    requests: int
    concurrency: int
    max_tokens: int
    devices: int = 1


@dataclass(frozen=True)
class Round:
    alone: Timing
    loaded: list[Timing]
    devices: int = 1


class Figure(BaseModel):
    value: Spread
    gain: Spread
    """How many times better than stock in the same round."""


class Side(BaseModel):
    setting: str
    visual_tokens_in: float
    visual_tokens_out: float
    visual_tokens_encoded: float | None = None
    """All three are the mean of a request."""
    figures: dict[str, Figure]


class Speeds(Stored):
    model: str
    load: Load
    sides: list[Side]
    """Stock comes first."""


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Round], float]
    more_is_better: bool = False


def p99(values: Sequence[float]) -> float:
    return float(np.percentile(values, 99))


def gaps(timings: Sequence[Timing]) -> list[float]:
    return [later - earlier for t in timings for earlier, later in pairwise(t.tokens)]


MEASURES = {
    "first_token_alone": Measure("first token alone, s", lambda r: r.alone.first_token),
    "throughput": Measure("requests a second", lambda r: len(r.loaded) / wall_time(r.loaded), True),
    "device_seconds": Measure(
        "device-seconds for 1,000", lambda r: 1000 * r.devices * wall_time(r.loaded) / len(r.loaded)
    ),
    "first_token_p50": Measure(
        "first token p50, s", lambda r: median(t.first_token for t in r.loaded)
    ),
    "latency_p99": Measure("whole answer p99, s", lambda r: p99([t.latency for t in r.loaded])),
    "token_gap_p99": Measure("between tokens p99, s", lambda r: p99(gaps(r.loaded))),
}


def group_images(queries: Sequence[Query], size: int) -> list[ReadBody]:
    """From a folder's queries, one body for each, with `size` different images."""
    if size > len(queries):
        # A repeat within a request is encoded only once, which would flatter both sides.
        raise TofuError(f"{size} images a request need as many files; there are {len(queries)}")

    def body(start: int) -> Json:
        group = [queries[(start + step) % len(queries)] for step in range(size)]
        images = [image.part for query in group for image in attachments(query.body())]
        text = {"type": "text", "text": group[0].text}
        return {"messages": [{"role": "user", "content": [*images, text]}]}

    return [partial(body, start) for start in range(len(queries))]


def labelled(texts: Iterable[str], stock: Setting) -> dict[str, Setting]:
    """Stock, then each setting once."""
    settings = {STOCK: stock}
    for setting in map(parse_setting, texts):
        settings.setdefault(format_setting(setting), setting)
    return settings


async def compare(
    client: Client, bodies: Sequence[ReadBody], settings: Mapping[str, Setting], load: Load
) -> Speeds:
    async def run(label: str, first: int, count: int) -> list[Timing]:
        chosen = (bodies[index % len(bodies)]() for index in range(first, first + count))
        requests = [streamed(client, body, settings[label], load.max_tokens) for body in chosen]
        try:
            timings = await send_all(client, requests, load.concurrency)
        except RequestFailed as error:
            raise setting_failed(label, error) from None
        for timing in timings:
            check_savings(timing.tofu, label)
        return timings

    async def one_round(label: str, number: int) -> Round:
        first = number * (load.requests + 1)
        [alone] = await run(label, first, 1)
        return Round(alone, await run(label, first + 1, load.requests), load.devices)

    await interleave("Warming up", {label: partial(run, label, count=1) for label in settings}, 1)
    sides = {label: partial(one_round, label) for label in settings}
    rounds = await interleave("Timing", sides, load.rounds)
    summaries = [summarise(label, rounds[label], rounds[STOCK]) for label in settings]
    return Speeds(model=client.model, load=load, sides=summaries)


def summarise(setting: str, rounds: Sequence[Round], stock: Sequence[Round]) -> Side:
    measures = dict(MEASURES)
    if not all(gaps(each.loaded) for each in (*rounds, *stock)):
        del measures["token_gap_p99"]  # Answers of one token.
    figures = {}
    for key, measure in measures.items():
        ours, theirs = ([measure.of(each) for each in side] for side in (rounds, stock))
        pair = (ours, theirs) if measure.more_is_better else (theirs, ours)
        figures[key] = Figure(value=Spread.of(ours), gain=Spread.of_ratios(*pair))
    savings = [timing.tofu for each in rounds for timing in each.loaded if timing.tofu]
    encoded = [tofu.tokens_encoded for tofu in savings if tofu.tokens_encoded is not None]
    return Side(
        setting=setting,
        visual_tokens_in=fmean(tofu.tokens_in for tofu in savings),
        visual_tokens_out=fmean(tofu.tokens_out for tofu in savings),
        visual_tokens_encoded=fmean(encoded) if encoded else None,
        figures=figures,
    )
