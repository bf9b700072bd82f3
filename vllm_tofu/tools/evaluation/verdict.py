"""What a run says about each setting, in plain words."""

from dataclasses import dataclass
from typing import Literal

from vllm_tofu.measure.intervals import FEW
from vllm_tofu.tools.evaluation.results import Results, Row

Tone = Literal["good", "unsure", "bad"]


@dataclass(frozen=True)
class Finding:
    setting: str
    tone: Tone
    headline: str
    reasons: list[str]


def findings(results: Results) -> list[Finding]:
    stock, *others = results.overall
    limit = results.max_divergence
    return [
        Finding(row.setting, *_headline(row, stock, limit), _reasons(row, stock)) for row in others
    ]


def gate_failures(results: Results) -> list[str]:
    """Why `--max-divergence` is not met. What was not measured does not pass."""
    if (limit := results.max_divergence) is None:
        return []
    failures = [f"questions not yet asked: {results.unfinished}"] if results.unfinished else []
    for row in results.overall[1:]:
        if row.divergence and row.divergence.value > limit:
            failures.append(f"{row.setting} diverges by {row.divergence.value:g}, above {limit:g}")
        elif missing := row.questions - row.measured:
            failures.append(f"{row.setting} was not measured for {missing} of its questions")
    return failures


def _headline(row: Row, stock: Row, limit: float | None) -> tuple[Tone, str]:
    found, noise = row.divergence, stock.divergence
    if row.failed or stock.failed:
        return "unsure", "No verdict: some requests failed"
    if found and limit is not None and found.value > limit:
        return "bad", f"Over the limit of {limit:g}"
    if row.difference and row.difference.high < 0:
        return "bad", "Gets fewer answers right"
    if not (found and noise) or row.measured < row.questions:
        return "unsure", "No verdict: divergence was not measured on every question"
    if limit is not None and found.high <= limit:
        return "good", f"Within the limit of {limit:g}"
    if limit is not None:
        return "unsure", f"Within the limit of {limit:g}, but it takes more questions to be sure"
    if found.low > noise.high:
        return "unsure", "Changes answers more than noise does; no limit was set"
    if row.measured < FEW:
        return "unsure", f"No verdict: it takes {FEW} questions or more"
    return "unsure", "Cannot be told from noise on these questions; no limit was set"


def _reasons(row: Row, stock: Row) -> list[str]:
    reasons = []
    if row.cost:
        encoded = "" if row.cost.encoded is None else f" and encodes {row.cost.encoded:.0%}"
        reasons.append(f"It keeps {row.cost.kept:.0%} of the visual tokens{encoded}.")
    if row.scored:
        reasons.append(f"It gets {row.right} of {row.scored} right; stock gets {stock.right}.")
    reasons.append(
        f"A number, a JSON field or a tool call changed in {row.facts_changed} of "
        f"{row.questions} replies."
    )
    if row.divergence and stock.divergence:
        reasons.append(
            f"Its divergence is {row.divergence.value:.3f}: about {100 * row.divergence.value:.1f} "
            f"tokens in 100 would differ from stock's. Noise alone gives "
            f"{stock.divergence.value:.3f}."
        )
    return reasons
