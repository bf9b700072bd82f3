"""Turns replies into outcomes: right or wrong, like stock's or not, and at what cost."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from vllm_tofu.measure.expected import JUDGE
from vllm_tofu.measure.journal import Stored
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.scoring import exact
from vllm_tofu.tools.evaluation.differences import ChangedFacts, FactKind, changed_facts
from vllm_tofu.tools.evaluation.judge import Case, Judgement
from vllm_tofu.tools.evaluation.records import Answer

CHANGE_ORDER = ["failed", "lost", "gained", "different"]


class Outcome(Stored):
    """One question under one setting. It holds none of the data's text."""

    id: str
    task: str
    setting: str
    failed: bool
    right: bool | None
    """None where nothing can score the reply. A failed request or verdict is wrong."""
    right_by_rule: bool | None
    verdict: bool | None
    agrees: bool
    images: int
    tokens_in: int | None
    tokens_out: int
    kv_tokens: int
    seconds: float
    tokens_encoded: int | None = None
    cut_off: bool = False
    fact: FactKind | None = None
    """The kind of fact that differs from stock's reply, if any."""
    divergence: float | None = None


class Change(Stored):
    """A reply that differs from stock's, with the texts."""

    id: str
    setting: str
    change: str
    question: str
    answer: str | None
    stock: str
    reply: str
    fact: FactKind | None = None
    details: tuple[str, ...] = ()
    divergence: float | None = None


@dataclass(frozen=True)
class Pairing:
    """A setting's answer to one question, beside stock's."""

    query: Query
    answer: Answer
    stock: Answer
    smaller: bool = False
    divergence: float | None = None

    @property
    def failed(self) -> bool:
        return bool(self.answer.error or self.stock.error)

    @cached_property
    def facts(self) -> ChangedFacts | None:
        return None if self.failed else changed_facts(self.stock, self.answer)

    @property
    def same(self) -> bool:
        return not (self.failed or self.facts) and exact(self.answer.reply, self.stock.reply)

    def case(self) -> Case | None:
        """What a judge should see: the reply beside the answer, or else beside stock's reply."""
        reference = self.query.expected.reference
        if reference is None and not (self.same or self.stock.error):
            reference = self.stock.said
        if reference is None or self.answer.error:
            return None
        return Case(self.query.text, reference, self.answer.said)

    def outcome(self, verdicts: Mapping[Case, Judgement] | None) -> Outcome:
        expected, answer, case = self.query.expected, self.answer, self.case()
        verdict = verdicts[case].match if verdicts and case else None
        by_rule = None if answer.error else expected.is_right(answer.scored_text)
        if expected.answer is None or (expected.scoring == JUDGE and verdicts is None):
            right = None
        else:
            right = bool(by_rule if verdicts is None else verdict)
        return Outcome(
            id=self.query.id,
            task=self.query.task,
            setting=answer.setting,
            failed=bool(answer.error),
            right=right,
            right_by_rule=by_rule,
            verdict=verdict,
            agrees=self.same or (expected.answer is None and bool(verdict)),
            images=self.query.images,
            # The server never saw a shrunk image at full size: stock's count stands for that.
            tokens_in=(self.stock if self.smaller else answer).tokens_in or None,
            tokens_out=answer.tokens_out,
            kv_tokens=answer.prompt_tokens + answer.completion_tokens,
            seconds=answer.seconds,
            tokens_encoded=answer.tokens_encoded,
            cut_off=answer.cut_off,
            fact=self.facts.kind if self.facts else None,
            divergence=self.divergence,
        )

    def change(self, verdicts: Mapping[Case, Judgement] | None) -> Change | None:
        outcome = self.outcome(verdicts)
        if self.answer is self.stock or (outcome.agrees and not self.facts):
            return None
        if self.failed:
            change = "failed"
        elif outcome.right == Pairing(self.query, self.stock, self.stock).outcome(verdicts).right:
            change = "different"
        else:
            change = "gained" if outcome.right else "lost"
        return Change(
            id=outcome.id,
            setting=outcome.setting,
            change=change,
            question=self.query.text,
            answer=self.query.expected.reference,
            stock=self.stock.error or self.stock.said,
            reply=self.answer.error or self.answer.said,
            fact=outcome.fact,
            details=tuple(self.facts.details) if self.facts else (),
            divergence=self.divergence,
        )


def worst_first(changes: Iterable[Change]) -> list[Change]:
    def rank(change: Change) -> tuple[bool, int, float]:
        return change.fact is None, CHANGE_ORDER.index(change.change), -(change.divergence or 0)

    return sorted(changes, key=rank)
