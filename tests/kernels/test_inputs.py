"""Bad arguments, and the checks that are meant to catch a wrong kernel."""

import pytest
import torch

from benchmarks.kernel.inputs import image_like, largest_mistake
from vllm_tofu import fuse
from vllm_tofu.errors import TofuError
from vllm_tofu.kernels import cpu
from vllm_tofu.kernels.kernel import Scanner, first_members, pool, self_check

ROWS = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fuse(ROWS, 0), "tau must be"),
        (lambda: fuse(ROWS, 1.01), "tau must be"),
        (lambda: fuse(ROWS, float("nan")), "tau must be"),
        (lambda: fuse(ROWS, None), "tau must be"),
        (lambda: fuse(ROWS, "paper"), "tau must be"),
        (lambda: fuse(ROWS[None], 0.5), r"\[M, N\].*\[1, 3, 4\]"),
        (lambda: fuse(ROWS[:, :0], 0.5), "N ≥ 1"),
        (lambda: fuse(ROWS.long(), 0.5), "floating point"),
        (lambda: fuse(ROWS.numpy(), 0.5), "torch tensor"),
        (lambda: Scanner([ROWS], [torch.ones(2)]), "slack must be 3"),
        (lambda: Scanner([ROWS], [-torch.ones(3)]), "slack must be"),
        (lambda: pool(ROWS, torch.arange(2)), "assignment"),
        (lambda: pool(ROWS, torch.tensor([0, 2, 2])), "assignment"),
        (lambda: pool(ROWS, torch.arange(3), torch.full((3,), torch.nan)), "mass must be"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(TofuError, match=message):
        call()


def test_first_members():
    assert first_members(torch.tensor([0, 0, 1, 0, 2, 1])).tolist() == [0, 2, 4]


def test_self_check_catches_a_wrong_scan(monkeypatch):
    scan = cpu._scan
    monkeypatch.setattr(cpu, "_scan", lambda rows, norms, limits: scan(rows, norms, limits - 0.05))
    with pytest.raises(TofuError, match="disagrees with its reference on cpu"):
        self_check("cpu", torch.float32)


def test_the_replay_catches_a_wrong_threshold():
    tokens = image_like(200, 32)
    assignment = fuse(tokens, 0.9).assignment
    assert largest_mistake(tokens, 0.9, assignment) == 0
    assert largest_mistake(tokens, 0.91, assignment) > 0.005
    assert largest_mistake(tokens, 0.89, assignment) > 0.005
