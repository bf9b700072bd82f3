"""The same requests under stock and under each setting, alone and under load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean, median

import numpy as np
from pydantic import BaseModel

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import Client, Part, RequestFailed
from vllm_tofu.measure.journal import Stored
from vllm_tofu.measure.questions import Question
from vllm_tofu.measure.setting import STOCK, format_setting, parse_setting
from vllm_tofu.tools.bench.rounds import Spread, interleave
from vllm_tofu.tools.bench.timing import Timing, chat, send_all, wall_time

Parts = Sequence[Part]


class Load(BaseModel):
    rounds: int
    requests: int
    concurrency: int
    max_tokens: int


@dataclass(frozen=True)
class Round:
    alone: Timing
    loaded: list[Timing]


class Figure(BaseModel):
    value: Spread
    gain: Spread
    """How many times better than stock in the same round."""


class Side(BaseModel):
    setting: str
    visual_tokens_in: float
    visual_tokens_out: float
    """Like `visual_tokens_in`, the mean of a request."""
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
    "first_token_p50": Measure(
        "first token p50, s", lambda r: median(t.first_token for t in r.loaded)
    ),
    "latency_p99": Measure("whole answer p99, s", lambda r: p99([t.latency for t in r.loaded])),
    "token_gap_p99": Measure("between tokens p99, s", lambda r: p99(gaps(r.loaded))),
}


def group_images(questions: Sequence[Question], size: int) -> list[Parts]:
    """From a folder's questions, one prompt for each, with `size` different images."""
    if size > len(questions):
        # A repeat within a request is encoded only once, which would flatter both sides.
        raise TofuError(f"{size} images a request need as many files; there are {len(questions)}")
    images = [question.images[0] for question in questions]
    return [
        [*(images[(start + step) % len(images)] for step in range(size)), question.question]
        for start, question in enumerate(questions)
    ]


async def compare(
    client: Client, prompts: Sequence[Parts], settings: Sequence[str], load: Load
) -> Speeds:
    labels = list(dict.fromkeys(format_setting(parse_setting(s)) for s in (STOCK, *settings)))

    async def run(label: str, first: int, count: int) -> list[Timing]:
        chosen = (prompts[index % len(prompts)] for index in range(first, first + count))
        requests = [chat(client, each, parse_setting(label), load.max_tokens) for each in chosen]
        try:
            timings = await send_all(client, requests, load.concurrency)
        except RequestFailed as error:
            raise TofuError(f"a request with {label} failed: {error}") from None
        if not all(timing.visual_tokens_in for timing in timings):
            raise TofuError("the response has no `tofu` object; start vLLM with --plugin tofu")
        return timings

    async def one_round(label: str, number: int) -> Round:
        first = number * (load.requests + 1)
        [alone] = await run(label, first, 1)
        return Round(alone, await run(label, first + 1, load.requests))

    await interleave("Warming up", {label: partial(run, label, count=1) for label in labels}, 1)
    sides = {label: partial(one_round, label) for label in labels}
    rounds = await interleave("Timing", sides, load.rounds)
    summaries = [summarise(label, rounds[label], rounds[STOCK]) for label in labels]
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
    timings = [timing for each in rounds for timing in each.loaded]
    return Side(
        setting=setting,
        visual_tokens_in=fmean(timing.visual_tokens_in for timing in timings),
        visual_tokens_out=fmean(timing.visual_tokens_out for timing in timings),
        figures=figures,
    )
