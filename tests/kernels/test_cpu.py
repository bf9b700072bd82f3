"""The CPU kernel's screen may never change a decision."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.kernel.inputs import image_like, largest_mistake
from vllm_tofu import fuse
from vllm_tofu.kernels import cpu, cpu_rows
from vllm_tofu.kernels.kernel import Scanner
from vllm_tofu.kernels.reference import fuse_reference


@pytest.mark.parametrize("seed", range(3))
def test_any_products_within_the_error_bound_give_the_same_result(monkeypatch, seed):
    tokens, error = image_like(500, 40, seed), 0.02
    signs = np.random.default_rng(seed)

    def worst_products(left, right):
        exact = left @ right.T
        return exact + np.float32(0.999 * error) * np.sign(signs.random(exact.shape, "f") - 0.5)

    monkeypatch.setattr(cpu, "screen_dtype", lambda: cpu.FLOAT32)
    monkeypatch.setattr(cpu, "screen_error", lambda *_: error)
    monkeypatch.setattr(cpu, "_multiply", worst_products)
    assert torch.equal(fuse(tokens, 0.88).assignment, fuse_reference(tokens, 0.88).assignment)


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize("dtype", {cpu.screen_dtype(), cpu.FLOAT32}, ids=str)
def test_real_products_stay_within_the_error_bound(dtype, precision):
    # Rows of equal elements round all of them the same way.
    flat = (torch.arange(3072) < 24 * torch.arange(1, 129)[:, None]).float()
    rows = torch.cat([flat, image_like(64, 3072)])
    units = np.empty(rows.shape, dtype)
    cpu_rows.write_units(rows.numpy(), cpu_rows.measure_norms(rows.numpy()), units)
    exact = torch.nn.functional.normalize(rows.double())
    torch.set_float32_matmul_precision(precision)
    try:
        misses = cpu_rows.as_tensor(cpu._multiply(units, units)) - exact @ exact.T
        assert misses.abs().max() <= cpu.screen_error(dtype, 3072)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_tokens_closer_than_the_screen_can_see():
    tokens = image_like(1, 64) + 0.05 * image_like(600, 64, seed=5)
    fused = fuse(tokens, 0.9999)
    assert 100 < len(fused.tokens) < 500
    assert torch.equal(fused.assignment, fuse_reference(tokens, 0.9999).assignment)


@pytest.mark.parametrize("tau", [0.8, 0.985])
def test_long_sequences(tau):
    tokens = image_like(3000, 48).bfloat16()
    assert largest_mistake(tokens, tau, fuse(tokens, tau).assignment) < 1e-7


@pytest.mark.slow
def test_float64_keeps_its_precision():
    tokens = image_like(100, 16).double() / 3
    actual, expected = fuse(tokens, 0.9), fuse_reference(tokens, 0.9)
    torch.testing.assert_close(actual.tokens, expected.tokens, rtol=0, atol=1e-13)


def test_the_memory_of_the_process_grows_linearly():
    """Of the process, since oneDNN's cache is hidden from Python. The rows are 8 MB."""
    script = """
import resource, torch
from vllm_tofu import fuse
tokens = torch.randn(32768, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
fuse(tokens[:100], 0.9)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert len(fuse(tokens, 0.9).tokens) == len(tokens)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert int(done.stdout) < 150


def test_products_come_in_a_few_shapes(monkeypatch):
    shapes, multiply = set(), cpu.as_tensor
    monkeypatch.setattr(cpu, "as_tensor", lambda rows: shapes.add(len(rows)) or multiply(rows))
    tokens = torch.randn(3 * cpu.MEANS, 64, generator=torch.Generator().manual_seed(0))
    Scanner([tokens]).assign([0.9])
    assert max(shapes) == cpu.MEANS


def test_a_fresh_process_imports_lazily_and_compiles_only_in_the_self_check():
    script = """
import sys, vllm_tofu
assert "torch" not in sys.modules
sys.modules["vllm"] = None

import torch
from benchmarks.kernel.inputs import image_like
from vllm_tofu.kernels import cpu_rows, cpu_scan, kernel, rules, steps

def signatures():
    members = [*vars(cpu_rows).values(), *vars(cpu_scan).values()]
    return sum(len(member.signatures) for member in members if hasattr(member, "py_func"))

kernel.self_check("cpu", torch.bfloat16)
at_start = signatures()
with torch.inference_mode():
    for length in (2, 333, 700):
        for dtype in (torch.bfloat16, torch.float32):
            tokens, ones = image_like(length, 99).to(dtype), torch.ones(length)
            scanner = kernel.Scanner([tokens[:, :50], tokens + 100], [ones, None])
            found, _ = steps.finish(rules.search_at_most(scanner, [length // 2] * 2))
            kernel.pool(tokens, found.assignment, ones)
assert signatures() == at_start > 0

from numba.np.ufunc import parallel
assert not parallel._is_initialized, "numba's threads would compete with torch's"
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
