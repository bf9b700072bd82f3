"""The audit's comparison and its giving way, with a model whose answers are known."""

import asyncio
import math
from unittest.mock import Mock

import pytest

from vllm_tofu.frontend import audit


def model(odd_places=()):
    """Says token 1 at 90 %, except at these places, where it says 2 at 60 %."""

    async def greedy(start, length):
        assert set(start) <= {1}, "it must read stock's answer"
        await asyncio.sleep(0.01)
        chances = [0.4 if len(start) + n in odd_places else 0.9 for n in range(length)]
        return [(1 + (p < 0.5), {1: math.log(p), 2: math.log(1 - p)}) for p in chances]

    return greedy


def case(odd_places=(), tokens=20, nbytes=0):
    return audit.AuditCase(model(), model(odd_places), tokens, nbytes, Mock())


@pytest.mark.parametrize(
    ("odd_places", "expected"), [((), 0), ((0,), 0.025), ((3, 4, 19), 0.075), (range(20), 0.5)]
)
def test_the_divergence_follows_stocks_answer_past_each_difference(odd_places, expected):
    assert asyncio.run(audit.score(case(odd_places))) == (pytest.approx(expected), not odd_places)


@pytest.mark.parametrize(
    ("busy", "nbytes", "outcome"),
    [
        ([False] * 99, 0, "same"),
        ([True] * 9999, 0, "dropped"),
        ([False, True], 0, "dropped"),
        ([False] * 99, 2**30, "dropped"),
    ],
    ids=["idle", "busy before", "busy meanwhile", "too large"],
)
def test_it_gives_way(monkeypatch, busy, nbytes, outcome):
    monkeypatch.setattr(audit, "PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(audit, "POLL_SECONDS", 0.001)
    offered, auditor = case(nbytes=nbytes), audit.Auditor(Mock(is_busy=Mock(side_effect=busy)))

    async def run():
        auditor.offer(offered)
        while not offered.metrics.count_audit.called:
            await asyncio.sleep(0.001)

    asyncio.run(run())
    offered.metrics.count_audit.assert_called_once_with(outcome)
