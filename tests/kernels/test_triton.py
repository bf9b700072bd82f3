"""The Triton kernel without a GPU: interpreted for its results, and compiled for real targets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks.kernel.inputs import image_like
from vllm_tofu.kernels import gpu
from vllm_tofu.kernels.steps import finish

ROOT = Path(__file__).parents[2]
LONG_WHEN_INTERPRETED = "random_shapes or self_check or (hard_cases and not bf16)"


def run_interpreted(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(f"not ({LONG_WHEN_INTERPRETED})", id="quick"),
        pytest.param(LONG_WHEN_INTERPRETED, id="long", marks=pytest.mark.slow),
    ],
)
def test_the_kernel_tests_pass_under_the_interpreter(selection):
    tests = Path(__file__).with_name("test_kernel.py")
    assert "[interpreter" in run_interpreted("-m", "pytest", "-v", tests, "-k", selection)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "end"), [([], "rehearsal"), (["--check-only"], "checks")])
def test_the_gpu_benchmark_rehearses_without_the_packages_other_dependencies(flags, end):
    script = """
import runpy, sys
sys.modules.update(dict.fromkeys(["numba", "pydantic", "rich", "vllm"]))
runpy.run_module("benchmarks.kernel.gpu", run_name="__main__")
"""
    assert f"{end} passed" in run_interpreted("-c", script, *flags)


def test_the_work_grows_as_the_tokens_times_the_means():
    script = """
import torch
from triton.runtime.interpreter import InterpreterBuilder
from vllm_tofu.kernels import gpu
from vllm_tofu.kernels.steps import finish

gpu.TUNING, dot = gpu.Tuning(panel=64, chunk=256), InterpreterBuilder.create_dot

def counted(builder, left, right, *rest):
    global products
    products += left.data.size * right.data.shape[1]
    return dot(builder, left, right, *rest)

InterpreterBuilder.create_dot = counted
for tokens in 128, 192, 256:
    products = 0
    finish(gpu.Batch([torch.eye(64).repeat(tokens // 64, 1)], [None]).scan({0: 0.9}))
    print(products)
"""
    short, longer, longest = map(int, run_interpreted("-c", script).split())
    assert longest - longer == longer - short > 0


@pytest.fixture
def launches(monkeypatch):
    """Records launches instead of running them."""
    recorded = []

    def record(program, *args, grid, warmup, **kwargs):
        recorded.append((program, args, kwargs))

    monkeypatch.setattr(JITFunction, "run", record)
    return recorded


def launch_everything(lengths, width, dtype):
    sequences = [image_like(length, width).to(dtype) for length in lengths]
    finish(
        gpu.Batch(sequences, [None] * len(lengths)).scan(dict.fromkeys(range(len(lengths)), 0.9))
    )
    tokens = sequences[0][1:]
    order, mass = torch.arange(len(tokens)), torch.ones(lengths[0])[1:]
    gpu.average(tokens, order, torch.ones_like(order), mass)


def sources(launches, target):
    """What Triton would compile for these launches, specialised as at run time."""
    backend, distinct = make_backend(target), {}
    for program, args, kwargs in launches:
        bind = create_function_from_signature(program.signature, program.params, backend)
        options, *parts = program._pack_args(backend, kwargs, *bind(*args, **kwargs))
        source = ASTSource(program, *parts[:3])
        distinct[source.hash()] = (source, options)
    return distinct


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        pytest.param(torch.float16, marks=pytest.mark.slow),
        pytest.param(torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_compiles_ahead_of_time(launches, capability, dtype):
    launch_everything([300], 72, dtype)
    target = GPUTarget("cuda", capability, 32)
    programs = {
        source.name: triton.compile(source, target=target, options=vars(options))
        for source, options in sources(launches, target).values()
    }
    assert len(programs) == 7
    for program in programs.values():
        assert program.asm["cubin"]
        # The most that a block may have on an H100, and on an A10, L4 or RTX card.
        assert program.metadata.shared <= (227 if capability == 90 else 99) * 1024
    assert ("wgmma" if capability == 90 else "mma.sync") in programs["token_cosines"].asm["ptx"]


def test_new_shapes_compile_nothing(launches):
    target = GPUTarget("cuda", 90, 32)
    launch_everything([320], 72, torch.bfloat16)
    at_start = sources(launches, target).keys()
    launch_everything([2], 1, torch.bfloat16)
    launch_everything([1025, 16, 777], 3072, torch.bfloat16)
    launch_everything([33], 899, torch.bfloat16)
    assert sources(launches, target).keys() == at_start


def test_launches_do_not_grow_with_the_number_of_images(launches):
    launch_everything([600], 8, torch.bfloat16)
    for_one = len(launches)
    launch_everything([600] * 20, 8, torch.bfloat16)
    assert len(launches) == 2 * for_one
