import pytest
import torch

from benchmarks.kernel.inputs import clusters, image_like
from vllm_tofu import fuse
from vllm_tofu.kernels import rules
from vllm_tofu.kernels.kernel import Scanner, count_rows
from vllm_tofu.kernels.steps import finish
from vllm_tofu.rule import PaperThreshold


def search_at_most(*arguments):
    return finish(rules.search_at_most(*arguments))


def raise_until(*arguments):
    return finish(rules.raise_until(*arguments))


class CountingScanner(Scanner):
    scans = 0

    def scan(self, taus):
        self.scans += any(tau is not None and tau < 1 for tau in taus)
        return super().scan(taus)


@pytest.mark.parametrize(
    ("length", "tau"), [(1, 0.9), (256, 0.9), (1792, 0.8), (3328, 0.7), (15000, 0.7)]
)
def test_paper_tau(length, tau):
    assert PaperThreshold().tau_for(length) == tau


@pytest.mark.parametrize("target", [60, 150, 240, 400, 590])
@pytest.mark.parametrize(
    "tokens", [image_like(600, 64), clusters(600, 256, 0.05)], ids=["image-like", "clusters"]
)
def test_a_search_lands_just_under_its_target_and_its_tau_reproduces_it(tokens, target):
    (found,) = search_at_most(Scanner([tokens]), [target])
    assert 0.95 * target <= found.count <= target
    assert found.count == count_rows(found.assignment)
    assert torch.equal(fuse(tokens, found.tau).assignment, found.assignment)


def test_a_search_takes_few_scans():
    scanners = [CountingScanner([image_like(600, 64, seed)]) for seed in range(0, 100, 5)]
    for scanner in scanners:
        search_at_most(scanner, [240])
    assert sum(scanner.scans for scanner in scanners) < 3 * len(scanners)


@pytest.mark.parametrize(("length", "target"), [(0, 1), (1, 1), (50, 50), (50, 900)])
def test_a_target_that_is_already_met_merges_nothing(length, target):
    (found,) = search_at_most(Scanner([torch.ones(length, 4)]), [target])
    assert (found.tau, found.count) == (1, length)


def test_an_unreachable_target_gives_the_smallest_count():
    (found,) = search_at_most(Scanner([torch.eye(5).repeat(8, 1)]), [2])
    assert found.count == 5


def test_a_very_low_tau_is_within_reach():
    tokens = torch.eye(30) + 1e-4
    assert search_at_most(Scanner([tokens]), [1])[0].count == 1


def test_duplicates_leave_a_gap_that_no_tau_fills():
    scanner = CountingScanner([image_like(20, 16).repeat(5, 1)])
    assert search_at_most(scanner, [80])[0].count == 20
    assert scanner.scans <= 2
    (raised,) = raise_until(scanner, [0.96], lambda _, assignment: count_rows(assignment) / 50 - 1)
    assert raised.tau < 1 and raised.count == 20


def test_searches_in_a_batch_do_not_affect_each_other():
    sequences = [image_like(length, 32, length) for length in (300, 40, 500, 90)]
    targets = [100, None, 450, 12]
    for tokens, target, found in zip(
        sequences, targets, search_at_most(Scanner(sequences), targets), strict=True
    ):
        (alone,) = search_at_most(Scanner([tokens]), [target])
        assert (found and found.tau) == (alone and alone.tau)
        assert (found is None) == (target is None)


def test_the_caller_may_count_more_than_rows():
    scanner = Scanner([image_like(500, 32)])
    (found,) = search_at_most(scanner, [300], lambda _, assignment: count_rows(assignment) + 120)
    assert 285 <= found.count == count_rows(found.assignment) + 120 <= 300


def test_a_search_under_slack_spares_rows_without_any():
    slack = (torch.arange(400) % 4).float()
    scanner = Scanner([image_like(400, 32)] * 2, [slack] * 2)
    reached, unreached = search_at_most(scanner, [200, 50])
    assert 190 <= reached.count <= 200
    assert unreached.count == 100


def test_raising_changes_only_a_tau_that_keeps_too_little():
    tokens, needed = image_like(600, 64), [10, 300, 601, 300]
    enough, raised, impossible, skipped = raise_until(
        Scanner([tokens] * 4),
        [0.85, 0.85, 0.85, None],
        lambda index, assignment: count_rows(assignment) / needed[index] - 1,
    )
    assert enough.tau == 0.85
    assert raised.tau > 0.85 and 300 <= raised.count <= 315
    assert torch.equal(fuse(tokens, raised.tau).assignment, raised.assignment)
    assert (impossible.tau, skipped) == (1, None)


def test_raising_serves_a_floor_on_part_of_the_sequence():
    tokens = image_like(200, 32)
    tokens = torch.cat([tokens, tokens + 0.3 * image_like(200, 32, seed=7)])

    def surplus(_, assignment):
        return (count_rows(assignment) - count_rows(assignment[:200])) / 100 - 1

    (found,) = raise_until(Scanner([tokens]), [0.7], surplus)
    assert 0 <= surplus(0, found.assignment) <= 0.051
