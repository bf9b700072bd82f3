"""Scores a share of the answered requests against stock, while the server has time to spare.

It holds a request's prompts only until they are scored, and keeps nothing but the two figures.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from vllm_tofu.frontend.metrics import PresetMetrics
from vllm_tofu.measure.divergence import Likeliest, divergence

logger = logging.getLogger("vllm.tofu")

ANSWER_TOKENS = 32
"""The most of an answer that is compared."""
RESTARTS = 8
"""Each token at which the two differ costs a request. The comparison ends at this many."""
MAX_HELD, MAX_BYTES = 8, 2**29
PATIENCE_SECONDS, POLL_SECONDS = 30, 0.05

Greedy = Callable[[list[int], int], Awaitable[list[tuple[int, Likeliest]]]]
"""Continues a prompt after the given tokens, for up to so many more: each with its rivals."""


class Occupancy(Protocol):
    def is_quiet(self) -> bool:
        """No user's request waits for the encoder or for its first token."""

    def is_busy(self) -> bool:
        """Users' requests queue, or would for want of what an audit holds."""


@dataclass
class AuditCase:
    stock: Greedy
    reduced: Greedy
    answer_tokens: int
    nbytes: int
    metrics: PresetMetrics
    since: float = field(default_factory=time.monotonic)


@dataclass
class Auditor:
    load: Occupancy
    _held: deque[AuditCase] = field(default_factory=deque)
    _task: asyncio.Task[None] | None = None

    def offer(self, case: AuditCase) -> None:
        held = sum(other.nbytes for other in self._held)
        if len(self._held) >= MAX_HELD or held + case.nbytes > MAX_BYTES:
            case.metrics.count_audit("dropped")
            return
        self._held.append(case)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._held:
            metrics = self._held[0].metrics
            try:
                scored = await self._when_quiet(self._held[0])
            except Exception as error:  # Most often, the prompt fits only when reduced.
                logger.debug("tofu: an audit was dropped after a %s", type(error).__name__)
                scored = None
            self._held.popleft()
            if scored is None:
                metrics.count_audit("dropped")
            else:
                metrics.audit_divergence.observe(scored[0])
                metrics.count_audit("same" if scored[1] else "different")

    async def _when_quiet(self, case: AuditCase) -> tuple[float, bool] | None:
        while not self.load.is_quiet() or self.load.is_busy():
            if time.monotonic() - case.since > PATIENCE_SECONDS:
                return None
            await asyncio.sleep(POLL_SECONDS)
        scoring = asyncio.create_task(score(case))
        while not (await asyncio.wait([scoring], timeout=POLL_SECONDS))[0]:
            if self.load.is_busy():
                scoring.cancel()
                await asyncio.wait([scoring])
                return None
        return scoring.result()


async def score(case: AuditCase) -> tuple[float, bool]:
    """The divergence along stock's greedy answer, and whether the reduced prompt gives that too.

    Where it picks another token, it is started again after stock's. That needs no prompt
    log-probabilities, which would take the device's memory for every token of the prompt.
    """
    stock = await case.stock([], min(case.answer_tokens, ANSWER_TOKENS))
    answer, differences = [token for token, _ in stock], 0
    theirs: list[Likeliest] = []
    while len(theirs) < len(answer) and differences < RESTARTS:
        # After one difference another is likely, and all that follows it is wasted.
        length = min(len(answer) - len(theirs), ANSWER_TOKENS // 4 if differences else len(answer))
        for token, likeliest in await case.reduced(answer[: len(theirs)], length):
            theirs.append(likeliest)
            if token != answer[len(theirs) - 1]:
                differences += 1
                break
    ours = [likeliest for _, likeliest in stock[: len(theirs)]]
    return divergence(ours, theirs), not differences
