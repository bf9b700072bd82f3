"""The flow of a request's images: select → encode → reduce → rewrite.

A worker takes the first three stages, on the first trip. Every route, the offline `LLM`, `inspect`
and `calibrate` come through `Pipeline.run`, and differ only in their courier.
"""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from vllm_tofu.errors import Refusal
from vllm_tofu.frontend.cache import FusedCache
from vllm_tofu.frontend.metrics import Metrics
from vllm_tofu.frontend.positions import AnswerLength, Positions
from vllm_tofu.frontend.prompt import Prompt, Replacement, Slot
from vllm_tofu.frontend.report import ImageReport, Report
from vllm_tofu.frontend.rules import Choice, Rules
from vllm_tofu.messages import Job, KvLayers, Piece, Result
from vllm_tofu.rows import Reduced
from vllm_tofu.rule import Rule

P = TypeVar("P", bound=Prompt)


class Courier(Protocol):
    async def fetch(self, pieces: list[Piece], shortest: int) -> list[Result]:
        """The first trip, for a prompt that will have at least `shortest` tokens.

        Whatever the engine would refuse afterwards, this refuses first.
        """


@dataclass(frozen=True)
class Wishes:
    """All that a request says about its images, besides the images."""

    choice: Choice
    answer: AnswerLength = field(default_factory=AnswerLength)
    lora: str | None = None


@dataclass
class Plan:
    wishes: Wishes
    """Settled for this prompt's resolution."""
    shortest: int
    """The fewest tokens that the prompt can come down to."""
    jobs: list[Job] = field(default_factory=list)
    known: dict[str, list[Reduced]] = field(default_factory=dict)
    """What the cache has, by job key."""
    pieces: list[Piece] = field(default_factory=list)
    """What must make the first trip."""


@dataclass
class Rewritten(Generic[P]):
    prompt: P
    report: Report
    images: list[Reduced]


@dataclass(frozen=True)
class Limits:
    """In visual tokens before fusion."""

    item: int
    series: int
    request: int


@dataclass
class Pipeline:
    rules: Rules
    positions: Positions
    limits: Limits
    cache: FusedCache
    metrics: Metrics
    kv_layers: tuple[KvLayers, ...]

    def plan(self, prompt: Prompt, wishes: Wishes) -> Plan:
        """Refuses what is too large, and finds out what the cache lacks."""
        slots = prompt.slots
        resolutions = {code for slot in slots if (code := slot.item.resolution) is not None}
        wishes = replace(wishes, choice=(choice := self.rules.settle(wishes.choice, resolutions)))
        if choice.rule is None or not slots:
            return Plan(wishes, prompt.length)

        groups = [slots] if choice.whole_request else [[slot] for slot in slots]
        jobs = [_job(group, choice.rule, wishes.lora, prompt.salt) for group in groups]
        self._check_size(jobs)
        least = sum(choice.rule.least_of_series(list(job.sizes)) for job in jobs)
        shortest = prompt.length - sum(slot.item.tokens for slot in slots) + least
        self.positions.check(self._unfused_positions(prompt), shortest, wishes.answer)

        known = {job.key: found for job in jobs if (found := self.cache.get(job.key))}
        missing = {job: g for job, g in zip(jobs, groups, strict=True) if job.key not in known}
        pieces = [Piece(job, n, s.item) for job, g in missing.items() for n, s in enumerate(g)]
        return Plan(wishes, shortest, jobs, known, pieces)

    async def run(self, prompt: P, wishes: Wishes, courier: Courier) -> Rewritten[P]:
        plan = self.plan(prompt, wishes)
        wishes, known = plan.wishes, plan.known
        report = Report(wishes.choice.name, wishes.choice.preset)
        if not plan.jobs:
            report.images = [ImageReport.untouched(slot.item.tokens) for slot in prompt.slots]
            return Rewritten(prompt, report, [])

        results = await courier.fetch(plan.pieces, plan.shortest) if plan.pieces else []
        reduced = known | self._accept(plan.pieces, results)
        images, names = [], []
        for result in results:
            report.add_times(result)
        for job in plan.jobs:
            images += reduced[job.key]
            names += _names(job, reduced[job.key])
            report.images += [ImageReport.of(i, job.key in known) for i in reduced[job.key]]
        shorter = self.rewrite(prompt, images, names, wishes)
        report.positions = "keep" if self._keeps_positions(prompt, images, wishes) else "close"
        report.kv_bytes_saved = sum(
            layers.bytes_for(prompt.length) - layers.bytes_for(shorter.length)
            for layers in self.kv_layers
        )
        return Rewritten(shorter, report, images)

    def rewrite(self, prompt: P, images: list[Reduced], names: list[str], wishes: Wishes) -> P:
        """The prompt with these rows for its slots. Equal `names` promise equal rows."""
        slots, adapter = prompt.slots, self.rules.adapter
        keep = self._keeps_positions(prompt, images, wishes)
        replacements = [
            Replacement(image, f"{name}-kept", adapter.positions_taken(slot.item) - len(image.rows))
            if keep
            else Replacement(image, f"{name}-closed", None)
            for slot, image, name in zip(slots, images, names, strict=True)
        ]
        return prompt.rewritten(replacements)

    def set_epoch(self, epoch: int) -> None:
        self.cache.advance(epoch)
        self.metrics.cache_bytes.set(self.cache.nbytes)

    def _keeps_positions(self, prompt: Prompt, images: list[Reduced], wishes: Wishes) -> bool:
        merged = sum(s.item.tokens - len(i.rows) for s, i in zip(prompt.slots, images, strict=True))
        unfused, length = self._unfused_positions(prompt), prompt.length - merged
        return self.positions.keeps(wishes.choice.wants_positions, unfused, length, wishes.answer)

    def _unfused_positions(self, prompt: Prompt) -> int:
        taken = self.rules.adapter.positions_taken
        return prompt.length + sum(taken(slot.item) - slot.item.tokens for slot in prompt.slots)

    def _check_size(self, jobs: list[Job]) -> None:
        largest, totals = max(max(job.sizes) for job in jobs), [sum(job.sizes) for job in jobs]
        for what, size, name, limit in (
            ("an item", largest, "vLLM's encoder cache size", self.limits.item),
            ("a sequence to fuse", max(totals), "max_item_tokens", self.limits.series),
            ("the request", sum(totals), "max_request_tokens", self.limits.request),
        ):
            if size > limit:
                raise Refusal(
                    f"{what} has {size} visual tokens, over {name} ({limit}): "
                    "send fewer or smaller images"
                )

    def _accept(self, pieces: list[Piece], results: list[Result]) -> dict[str, list[Reduced]]:
        """Store each job's images, or raise the first failure."""
        if failure := next((result.failure for result in results if result.failure), None):
            raise failure.as_error()
        fresh: dict[str, list[Reduced]] = {}
        for piece, result in zip(pieces, results, strict=True):
            assert result.image
            fresh.setdefault(piece.job.key, []).append(result.image)
            if len(fresh[piece.job.key]) == len(piece.job.sizes):
                self.cache.put(piece.job.key, fresh[piece.job.key], result.epoch)
        self.metrics.cache_bytes.set(self.cache.nbytes)
        return fresh


def _job(slots: list[Slot], rule: Rule, lora: str | None, salt: str | None) -> Job:
    key = _digest(repr(([slot.hash for slot in slots], rule, lora, salt)))
    return Job(key, rule, tuple(slot.item.tokens for slot in slots))


def _names(job: Job, images: list[Reduced]) -> list[str]:
    """Encoded again in another batch, an image can fuse differently under the same key."""
    identity = _digest(job.key, *(image.groups.numpy().tobytes() for image in images))
    return [f"tofu-{identity}-{index}" for index in range(len(images))]


def _digest(text: str, *blobs: bytes) -> str:
    return hashlib.sha256(b"".join([text.encode(), *blobs])).hexdigest()
