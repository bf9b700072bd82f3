"""Turns replies into outcomes: right or wrong, like stock's or not, and at what cost."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_tofu.measure.journal import Stored
from vllm_tofu.measure.questions import JUDGE, Question
from vllm_tofu.measure.scoring import exact
from vllm_tofu.tools.evaluation.asking import Answer
from vllm_tofu.tools.evaluation.judge import Case, Judgement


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


class Change(Stored):
    """A reply that differs from stock's, with the texts."""

    id: str
    setting: str
    change: str
    question: str
    answer: str | None
    stock: str
    reply: str


@dataclass(frozen=True)
class Pairing:
    question: Question
    answer: Answer
    stock: Answer
    smaller: bool

    @property
    def same(self) -> bool:
        failed = self.answer.error or self.stock.error
        return not failed and exact(self.answer.reply, self.stock.reply)

    def case(self) -> Case | None:
        """What a judge should see: the reply beside the answer, or else beside stock's reply."""
        reference = self.question.answer
        if reference is None and not (self.same or self.stock.error):
            reference = self.stock.reply
        if reference is None or self.answer.error:
            return None
        return Case(self.question.question, reference, self.answer.reply)

    def outcome(self, verdicts: Mapping[Case, Judgement] | None) -> Outcome:
        question, answer, case = self.question, self.answer, self.case()
        verdict = verdicts[case].match if verdicts and case else None
        by_rule = None if answer.error else question.is_right(answer.reply)
        if question.answer is None or (question.scoring == JUDGE and verdicts is None):
            right = None
        else:
            right = bool(by_rule if verdicts is None else verdict)
        return Outcome(
            id=question.id,
            task=question.task,
            setting=answer.setting,
            failed=bool(answer.error),
            right=right,
            right_by_rule=by_rule,
            verdict=verdict,
            agrees=self.same or (question.answer is None and bool(verdict)),
            images=len(question.images),
            # The server never saw a shrunk image at full size: stock's count stands for that.
            tokens_in=(self.stock if self.smaller else answer).tokens_in or None,
            tokens_out=answer.tokens_out,
            kv_tokens=answer.prompt_tokens + answer.completion_tokens,
            seconds=answer.seconds,
        )


def changes(pairings: list[Pairing], verdicts: Mapping[Case, Judgement] | None) -> Iterator[Change]:
    for pairing in pairings:
        if pairing.answer is pairing.stock or (outcome := pairing.outcome(verdicts)).agrees:
            continue
        before = Pairing(pairing.question, pairing.stock, pairing.stock, False).outcome(verdicts)
        if outcome.failed or before.failed:
            change = "failed"
        elif outcome.right == before.right:
            change = "different"
        else:
            change = "gained" if outcome.right else "lost"
        stock, reply = (each.error or each.reply for each in (pairing.stock, pairing.answer))
        yield Change(
            id=outcome.id,
            setting=outcome.setting,
            change=change,
            question=pairing.question.question,
            answer=pairing.question.answer,
            stock=stock,
            reply=reply,
        )
