"""The summary of a run: the format of `results.json`, and how it is computed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev
from typing import Literal

from pydantic import BaseModel

from vllm_tofu.measure.intervals import Estimate, Interval, mean_of, mean_of_chances, ratio_of_sums
from vllm_tofu.measure.journal import Stored
from vllm_tofu.measure.setting import STOCK
from vllm_tofu.tools.evaluation.marking import Outcome

Averaging = Literal["questions", "tasks"]
FEWEST_TIMED = 5


class Cost(BaseModel):
    """Over the requests that succeeded."""

    tokens_in: float
    """Visual tokens in the mean question, before any reduction."""
    kept: float
    """The share of all visual tokens that stayed."""
    kept_mean: float
    kept_sd: float
    """Mean and standard deviation of each question's own share."""
    kv_tokens_mean: float
    kv_tokens_max: int
    seconds: float
    encoded: float | None = None
    """The share of all visual tokens that were encoded, if the server says."""


class Row(BaseModel):
    setting: str
    questions: int
    failed: int
    images: float
    scored: int
    right: int
    accuracy: Interval | None
    difference: Interval | None
    agreement: Interval
    cost: Cost | None
    divergence: Interval | None = None
    """In stock's row, stock against itself."""
    measured: int = 0
    """The questions that have a divergence."""
    facts_changed: int = 0
    cut_off: int = 0
    speedup: Interval | None = None
    """Stock's time over this setting's, on the questions that both answered."""


class Judging(BaseModel):
    model: str
    labels: Literal["model-labelled"] = "model-labelled"
    verdicts: int
    failed: int
    also_scored_by_rule: int
    agree_with_rule: int


class Results(Stored):
    """Holds none of the data's text, so it can be published where the data cannot."""

    model: str
    max_tokens: int
    concurrency: list[int]
    rules: dict[str, str]
    kv_bytes_per_token: int | None
    refused: int = 0
    """Questions that are left out because every setting refused them."""
    unfinished: int
    """Questions left out because some setting has not been asked yet."""
    judge: Judging | None
    weighting: Averaging
    overall: list[Row]
    tasks: dict[str, list[Row]]
    max_divergence: float | None = None


def summarise(
    outcomes: Sequence[Outcome], weighting: Averaging
) -> tuple[list[Row], dict[str, list[Row]]]:
    """A row for each setting: overall, and for each task."""
    stock = {outcome.id: outcome for outcome in outcomes if outcome.setting == STOCK}
    grouped: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        grouped[outcome.setting][outcome.task].append(outcome)
    overall, tasks = [], defaultdict(list)
    for by_task in grouped.values():
        groups = list(by_task.values())
        pooled = [[outcome for group in groups for outcome in group]]
        overall.append(_row(groups if weighting == "tasks" else pooled, stock))
        for task, group in by_task.items():
            tasks[task].append(_row([group], stock))
    return overall, tasks


def _row(groups: list[list[Outcome]], stock: Mapping[str, Outcome]) -> Row:
    """Each group has the same weight in the shares."""
    outcomes = [outcome for group in groups for outcome in group]
    scored = [[outcome for outcome in group if outcome.right is not None] for group in groups]
    accuracy = difference = None
    if all(scored):
        accuracy = mean_of([Estimate.share([bool(o.right) for o in g]) for g in scored]).interval()
        if outcomes[0].setting != STOCK:
            pairs = [[bool(o.right) - bool(stock[o.id].right) for o in g] for g in scored]
            difference = mean_of(list(map(Estimate.difference, pairs))).interval()
    divergences = [[o.divergence for o in group if o.divergence is not None] for group in groups]
    return Row(
        setting=outcomes[0].setting,
        questions=len(outcomes),
        failed=sum(outcome.failed for outcome in outcomes),
        images=round(fmean(outcome.images for outcome in outcomes), 2),
        scored=sum(map(len, scored)),
        right=sum(bool(outcome.right) for outcome in outcomes),
        accuracy=accuracy,
        difference=difference,
        agreement=mean_of([Estimate.share([o.agrees for o in g]) for g in groups]).interval(),
        cost=_cost(outcomes),
        divergence=mean_of_chances(divergences) if all(divergences) else None,
        measured=sum(map(len, divergences)),
        facts_changed=sum(outcome.fact is not None for outcome in outcomes),
        cut_off=sum(outcome.cut_off for outcome in outcomes),
        speedup=_speedup(outcomes, stock),
    )


def _speedup(outcomes: list[Outcome], stock: Mapping[str, Outcome]) -> Interval | None:
    pairs = [
        (stock[o.id].seconds, o.seconds)
        for o in outcomes
        if o.setting != STOCK and o.seconds and not (o.failed or stock[o.id].failed)
    ]
    return ratio_of_sums(pairs) if len(pairs) >= FEWEST_TIMED else None


def _cost(outcomes: list[Outcome]) -> Cost | None:
    done = [(o, o.tokens_in) for o in outcomes if o.tokens_in and not o.failed]
    if not done:
        return None
    shares = [outcome.tokens_out / before for outcome, before in done]
    total = sum(before for _, before in done)
    encoded = [o.tokens_encoded for o, _ in done if o.tokens_encoded is not None]
    return Cost(
        tokens_in=round(total / len(done), 1),
        kept=round(sum(outcome.tokens_out for outcome, _ in done) / total, 5),
        kept_mean=round(fmean(shares), 5),
        kept_sd=round(pstdev(shares), 5),
        kv_tokens_mean=round(fmean(outcome.kv_tokens for outcome, _ in done), 1),
        kv_tokens_max=max(outcome.kv_tokens for outcome, _ in done),
        seconds=round(fmean(outcome.seconds for outcome, _ in done), 4),
        encoded=round(sum(encoded) / total, 5) if len(encoded) == len(done) else None,
    )
