"""A run's output folder: fills it with replies, and turns those into results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import Client
from vllm_tofu.measure.journal import Journal, digest, open_journal, write_jsonl, write_whole
from vllm_tofu.measure.jsonl import blaming
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.setting import STOCK
from vllm_tofu.measure.terminal import notify
from vllm_tofu.measure.workers import Attempts
from vllm_tofu.tools.evaluation import page, plot, report
from vllm_tofu.tools.evaluation.asking import Asker, kv_bytes_per_token
from vllm_tofu.tools.evaluation.judge import Case, Judgement, judge
from vllm_tofu.tools.evaluation.marking import Change, Outcome, Pairing, worst_first
from vllm_tofu.tools.evaluation.records import Answer, Measurement, Run
from vllm_tofu.tools.evaluation.results import Averaging, Judging, Results, summarise
from vllm_tofu.tools.evaluation.variants import Variant


@dataclass
class Folder:
    path: Path
    replies: Journal[Answer]
    measurements: Journal[Measurement]

    def last_run(self) -> Run:
        if not (file := self.path / "run.json").exists():
            raise TofuError(f"{self.path}: no run to report on")
        with blaming(file):
            return Run.model_validate_json(file.read_bytes())

    async def ask(
        self,
        client: Client,
        queries: Sequence[Query],
        variants: Sequence[Variant],
        max_tokens: int,
        concurrency: int,
        with_divergence: bool,
    ) -> None:
        run = Run(model=client.model, max_tokens=max_tokens, probes={})
        earlier = self.last_run() if (self.path / "run.json").exists() else run
        measurements = Attempts(self.measurements) if with_divergence else None
        asker = Asker(client, run, variants, Attempts(self.replies), measurements, concurrency)
        await asker.try_settings()
        if len({(each.model, each.max_tokens, each.probes[STOCK]) for each in (run, earlier)}) > 1:
            raise TofuError(
                f"{self.path} holds a run with another model, resolution or --max-tokens "
                f"({earlier.model}, {earlier.max_tokens}); choose another --output"
            )
        run.probes = earlier.probes | run.probes
        run.kv_bytes_per_token = await kv_bytes_per_token(client) or earlier.kv_bytes_per_token
        write_whole(self.path / "run.json", run.model_dump_json(indent=1) + "\n")
        # Shuffled, so that a run that is cut short is still a fair sample.
        await asker.ask(sorted(queries, key=lambda query: digest(query.id)))

    async def report(
        self,
        queries: Sequence[Query],
        variants: Sequence[Variant],
        weighting: Averaging,
        judge_client: Client | None,
        max_divergence: float | None,
    ) -> tuple[Results, list[Change]]:
        run = self.last_run()
        asked = list(self._pairings(run, queries, variants))
        usable = {each.query.id for each in asked if not _is_refusal(each.answer)}
        refused = {p.query.id: p.answer.error for p in asked if p.query.id not in usable}
        pairings = [each for each in asked if each.query.id in usable]
        if refused:
            first = "{!r:.80}: {}".format(*next(iter(refused.items())))
            if not pairings:
                raise TofuError(f"the server refused every request, such as {first}")
            notify(f"Left out, since stock refuses them too: {len(refused)}, such as {first}")
        if not pairings:
            raise TofuError(f"{self.path}: no question has been asked under all these settings")
        verdicts = None
        if judge_client:
            with open_journal(self.path / "verdicts.jsonl", Judgement) as journal:
                verdicts = await judge(
                    judge_client, filter(None, map(Pairing.case, pairings)), journal
                )
        outcomes = [pairing.outcome(verdicts) for pairing in pairings]
        overall, tasks = summarise(outcomes, weighting)
        results = Results(
            model=run.model,
            max_tokens=run.max_tokens,
            concurrency=sorted({t.answer.concurrency for t in pairings if not t.answer.error}),
            rules={variant.label: run.probes[variant.label][0] for variant in variants},
            kv_bytes_per_token=run.kv_bytes_per_token,
            unfinished=len(queries) - overall[0].questions - len(refused),
            refused=len(refused),
            judge=_judging(judge_client.model, verdicts or {}, outcomes) if judge_client else None,
            weighting=weighting,
            overall=overall,
            tasks=tasks,
            max_divergence=max_divergence,
        )
        changed = worst_first(filter(None, (pairing.change(verdicts) for pairing in pairings)))
        write_whole(self.path / "results.json", results.model_dump_json(indent=1) + "\n")
        write_jsonl(self.path / "outcomes.jsonl", outcomes)
        write_jsonl(self.path / "changed.jsonl", changed)
        write_whole(self.path / "report.md", report.markdown(results))
        plot.draw(results, self.path / "plot.png")
        by_id = {query.id: query for query in queries}
        html = page.render(results, changed, by_id, self.path / "plot.png")
        write_whole(self.path / "report.html", html)
        return results, changed

    def _pairings(
        self, run: Run, queries: Sequence[Query], variants: Sequence[Variant]
    ) -> Iterator[Pairing]:
        """Only questions asked under every setting, so that all rows cover the same ones."""
        for query in queries:
            answers = [a for v in variants if (a := self.replies.get(run.key(query, v)))]
            if len(answers) == len(variants):
                for variant, answer in zip(variants, answers, strict=True):
                    measured = self.measurements.get(answer.key)
                    found = measured.divergence if measured else None
                    yield Pairing(query, answer, answers[0], variant.smaller is not None, found)


def _is_refusal(answer: Answer) -> bool:
    """Real logs hold bad requests. Asking again cannot help, and they say nothing of a setting."""
    return (answer.error or "").startswith(("HTTP 400", "HTTP 422"))


def _judging(model: str, verdicts: Mapping[Case, Judgement], outcomes: list[Outcome]) -> Judging:
    both = [o for o in outcomes if o.verdict is not None and o.right_by_rule is not None]
    return Judging(
        model=model,
        verdicts=len(verdicts),
        failed=sum(verdict.match is None for verdict in verdicts.values()),
        also_scored_by_rule=len(both),
        agree_with_rule=sum(outcome.verdict == outcome.right_by_rule for outcome in both),
    )


@contextmanager
def open_folder(path: Path) -> Iterator[Folder]:
    with (
        open_journal(path / "replies.jsonl", Answer) as replies,
        open_journal(path / "divergences.jsonl", Measurement) as measurements,
    ):
        yield Folder(path, replies, measurements)
