"""What every kernel must do: each test runs on all of them."""

import random

import pytest
import torch

from benchmarks.kernel.inputs import HARD_CASES, clusters, image_like
from vllm_tofu import fuse
from vllm_tofu.errors import TofuError
from vllm_tofu.kernels.kernel import Scanner, pool, self_check
from vllm_tofu.kernels.reference import fuse_reference
from vllm_tofu.kernels.rules import search_at_most
from vllm_tofu.kernels.steps import finish

dtypes = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"]
)


def assert_matches_reference(tokens, tau):
    before = tokens.clone()
    actual, expected = fuse(tokens, tau), fuse_reference(tokens, tau)
    assert actual.assignment.tolist() == expected.assignment.tolist()
    assert actual.weights.tolist() == expected.weights.tolist()
    assert (actual.tokens.dtype, actual.tokens.device) == (tokens.dtype, tokens.device)
    misses = (actual.tokens.double() - expected.tokens.double()).norm(dim=1)
    assert (
        misses <= 4 * torch.finfo(tokens.dtype).eps * expected.tokens.double().norm(dim=1)
    ).all()
    assert torch.equal(tokens, before)


@dtypes
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases(device, case, dtype):
    assert_matches_reference(HARD_CASES[case](image_like(80, 70), dtype).to(device, dtype), 0.9)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_thresholds(device, seed):
    pick = random.Random(seed)
    tokens = image_like(pick.randint(2, 400), pick.choice([3, 17, 64, 130]), seed)
    dtype = pick.choice([torch.bfloat16, torch.float16, torch.float32])
    assert_matches_reference(tokens.to(device, dtype), pick.uniform(0.75, 0.98))


def test_compares_with_the_running_mean_and_not_its_first_member(device):
    angles = torch.tensor([0.0, 20, 34, -16]).deg2rad()
    tokens = torch.stack([angles.cos(), angles.sin()], dim=1).to(device)
    # τ = 0.9 is 25.8°: 34° is 24° from the mean, which then lies 34° from -16°.
    assert fuse(tokens, 0.9).assignment.tolist() == [0, 0, 0, 1]


def test_a_token_joins_the_next_closest_mean_once_the_closest_has_moved_away(device):
    angles = torch.tensor([0.0, 40, -20, 18]).deg2rad()
    tokens = torch.stack([angles.cos(), angles.sin()], dim=1).to(device)
    assert fuse(tokens, 0.9).assignment.tolist() == [0, 1, 0, 1]


def test_merges_only_strictly_above_tau(device):
    tokens = torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 1]], device=device)
    assert fuse(tokens, 0.5).assignment.tolist() == [0, 1]
    assert fuse(tokens, 0.499999).assignment.tolist() == [0, 0]


def test_the_first_of_equally_close_means_wins(device):
    tokens = torch.tensor([[1.0, 0], [0, 1], [1, 1]], device=device)
    assert fuse(tokens, 0.5).assignment.tolist() == [0, 1, 0]


@dtypes
def test_tau_one_returns_the_input_bit_for_bit(device, dtype):
    tokens = image_like(3, 20).repeat(2, 1).to(device, dtype)
    tokens[:, 0] = -0.0
    assert torch.equal(fuse(tokens, 1).tokens.view(torch.uint8), tokens.view(torch.uint8))


@pytest.mark.parametrize("length", [0, 1])
def test_shortest_sequences(device, length):
    tokens = torch.ones(length, 8, device=device)
    assert_matches_reference(tokens, 0.5)
    assert fuse(tokens, 0.5).tokens.shape == (length, 8)


def test_strided_input_that_needs_gradients(device):
    tokens = image_like(40, 60).to(device).requires_grad_()
    assert_matches_reference(tokens[::2, 1::3], 0.9)
    assert_matches_reference(tokens.T.contiguous().T[:20], 0.9)


@dtypes
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_refuses_values_that_are_not_finite(device, dtype, value):
    tokens = torch.ones(5, 70, dtype=dtype, device=device)
    tokens[3, 66] = value
    with pytest.raises(TofuError, match="NaN or infinity"):
        fuse(tokens, 1)


def test_a_batch_gives_each_sequence_its_own_result(device):
    shapes = [(70, 24), (0, 24), (9, 24), (20, 24), (12, 40), (66, 24), (5, 24)]
    sequences = [image_like(*shape, seed).to(device) for seed, shape in enumerate(shapes)]
    taus = [0.9, 0.9, None, 1.0, 0.8, 0.85, 0.9]
    for tokens, tau, actual in zip(sequences, taus, Scanner(sequences).assign(taus), strict=True):
        if tau is None:
            assert actual is None
        else:
            assert torch.equal(actual, fuse_reference(tokens, tau).assignment.cpu())


def test_slack_sets_each_rows_threshold(device):
    tokens = HARD_CASES["uneven_norms"](image_like(70, 24), torch.float16).to(device)
    slack = (torch.arange(70, device=device) % 7 / 2) ** 3
    (actual,) = Scanner([tokens], [slack]).assign([0.9])
    assert torch.equal(actual, fuse_reference(tokens, 0.9, slack).assignment.cpu())
    assert not torch.equal(actual, fuse_reference(tokens, 0.9).assignment.cpu())


def test_no_slack_keeps_even_duplicates_apart(device):
    tokens = image_like(1, 24).repeat(4, 1).to(device)
    (actual,) = Scanner([tokens], [torch.tensor([1.0, 0, 1, 0], device=device)]).assign([0.5])
    assert actual.tolist() == [0, 1, 0, 2]


def test_members_that_cancel_out(device):
    tokens = torch.tensor([[2.0, 0], [-2, 0], [0, 1], [0, 3], [1, 0]], device=device)
    slack = torch.tensor([1.0, 5, 1, 1, 5], device=device)
    (actual,) = Scanner([tokens], [slack]).assign([0.5])
    assert actual.tolist() == [0, 0, 1, 1, 0]


def test_pool_weighs_by_mass(device):
    tokens = torch.tensor([[1.0], [7], [5], [2], [4]], device=device).repeat(1, 600)
    assignment = torch.tensor([0, 1, 0, 2, 2], device=device)
    fused = pool(tokens, assignment, torch.tensor([3, 0.1, 1, 0, 0], device=device))
    assert torch.equal(fused.tokens.cpu(), torch.tensor([[2.0], [7], [3]]).repeat(1, 600))
    assert fused.weights.tolist() == [2, 1, 2]


def test_a_search_finds_the_groups(device):
    scanner = Scanner([clusters(24, 64, 0.25).to(device, torch.bfloat16)])
    (found,) = finish(search_at_most(scanner, [6]))
    assert found.assignment.bincount().tolist() == [4] * 6


def test_self_check_passes(device):
    self_check(device, torch.bfloat16)
