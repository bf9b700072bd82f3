"""How far a profile moves the model from stock, through the server's own pipeline."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from rich.progress import Progress

from vllm_tofu.frontend.pipeline import Rewritten
from vllm_tofu.integration.offline import Offline
from vllm_tofu.integration.prompts import RenderedPrompt
from vllm_tofu.measure.divergence import divergence
from vllm_tofu.measure.intervals import mean_of_chances
from vllm_tofu.measure.journal import Entry, Journal, digest
from vllm_tofu.profiles.format import Costs, Measured, Profile
from vllm_tofu.tools.calibration.bounds import least_tolerance
from vllm_tofu.tools.calibration.samples import Sample
from vllm_tofu.tools.calibration.stock import Stock, render, stock_of
from vllm_tofu.worker.store import TensorStore, key_of

Folds = list[tuple[Profile | None, list[list[Sample]]]]
"""Groups of samples, under a profile that has not seen them."""


class Comparison(Entry):
    divergence: float = 0
    same_answer: bool = True
    same_digits: bool = True


@dataclass
class Totals:
    """What some requests cost, in tokens."""

    tokens_in: int = 0
    tokens_encoded: int = 0
    tokens_out: int = 0
    text: int = 0
    work: float = 0
    """The encoder's, in whole tokens' worth."""

    def add(self, outcome: Rewritten[RenderedPrompt]) -> None:
        self.tokens_in += outcome.report.tokens_in
        self.tokens_encoded += outcome.report.tokens_encoded
        self.tokens_out += outcome.report.tokens_out
        self.work += outcome.report.encoder_work * outcome.report.tokens_in
        self.text += outcome.prompt.length - outcome.report.tokens_out

    def time(self, costs: Costs) -> float:
        """To the first token, as a share of stock's."""

        def seconds(encoded: float, kept: int) -> float:
            return costs.encoder * encoded + costs.language_model * (kept + self.text)

        return seconds(self.work, self.tokens_out) / seconds(self.tokens_in, self.tokens_in)


@dataclass
class Meter:
    engine: Offline
    costs: Costs
    encodings: TensorStore
    stocks: TensorStore
    journal: Journal[Comparison]
    progress: Progress

    def stock(self, sample: Sample) -> Stock:
        return stock_of(self.engine, sample, self.stocks)

    def time(self, folds: Folds) -> float:
        """It needs no language model."""
        totals = Totals()
        firsts = [(profile, [group[:1] for group in groups]) for profile, groups in folds]
        for _, _, outcome in self._run(firsts, "Counting"):
            totals.add(outcome)
        return totals.time(self.costs)

    def measure(self, folds: Folds, title: str) -> Measured:
        totals, by_group, by_task = Totals(), defaultdict(list), defaultdict(list)
        same_answers, labels = [], []
        for group, sample, outcome in self._run(folds, title):
            stock = self.stock(sample)
            compared = self._compare(sample, stock, outcome)
            by_group[group].append(compared.divergence)
            by_task[sample.task].append(compared.divergence)
            same_answers.append(compared.same_answer)
            if sample.number is None:  # Planted pictures are no part of the operator's traffic.
                totals.add(outcome)
            elif sample.number in "".join(self.engine.words(stock.answer.tolist())):
                labels.append(compared.same_digits)
        # Questions about one image are not independent, so each group counts once.
        means = sorted(map(fmean, by_group.values()))
        # With few images it is the verdict that says so, and a level can still be chosen.
        mean = mean_of_chances([means], few=0)
        found = Measured(
            questions=len(same_answers),
            kept=round(totals.tokens_out / totals.tokens_in, 4),
            encoded=round(totals.tokens_encoded / totals.tokens_in, 4),
            encoder_work=round(totals.work / totals.tokens_in, 4),
            time=round(totals.time(self.costs), 4),
            divergence=mean.value,
            margin=round(mean.high - mean.value, 5),
            worst_images=round(fmean(means[-math.ceil(len(means) / 10) :]), 5),
            tasks={task: round(fmean(values), 5) for task, values in by_task.items()},
            same_answers=sum(same_answers),
            small_print=(sum(labels), len(labels)),
        )
        needed = least_tolerance(found)
        lost = f"only {sum(labels)} of {len(labels)} labels read"
        self.progress.console.print(
            f"{title}: {found.time:.0%} of stock's time, divergence {found.divergence:.3f}, "
            + (lost if math.isinf(needed) else f"tolerance needed {needed:.3f}"),
            markup=False,
            soft_wrap=True,
        )
        return found

    def _run(
        self, folds: Folds, title: str
    ) -> Iterator[tuple[int, Sample, Rewritten[RenderedPrompt]]]:
        task = self.progress.add_task(title, total=sum(len(groups) for _, groups in folds))
        for profile, groups in folds:
            self.engine.use(profile, self.encodings)
            for group in groups:
                for sample in group:
                    prompt = render(self.engine, sample)
                    yield id(group), sample, self.engine.reduce(prompt, tau="auto", scope="image")
                self.progress.advance(task)
        self.progress.remove_task(task)

    def _compare(
        self, sample: Sample, stock: Stock, outcome: Rewritten[RenderedPrompt]
    ) -> Comparison:
        """The model reads stock's answer, so one early change is counted once."""
        if (
            outcome.report.tokens_out == outcome.report.tokens_in
            and outcome.report.encoder_work == 1
        ):
            return Comparison(key="")
        key = digest(
            sample.key, key_of([part for i in outcome.images for part in (i.rows, i.kept)])
        )
        if known := self.journal.get(key):
            return known
        answer = stock.answer.tolist()
        logprobs = self.engine.read(outcome.prompt, answer).logprobs
        same = (logprobs.argmax(1) == stock.likeliest[:, 0]).tolist()
        has_digit = [any(map(str.isdigit, word)) for word in self.engine.words(answer)]
        theirs = stock.by_token(logprobs.gather(1, stock.likeliest))
        return self.journal.add(
            Comparison(
                key=key,
                divergence=divergence(stock.by_token(stock.logprobs), theirs),
                same_answer=all(same),
                same_digits=all(
                    equal for equal, digit in zip(same, has_digit, strict=True) if digit
                ),
            )
        )
