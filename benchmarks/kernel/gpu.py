"""Check, tune and time the Triton kernel. Needs only torch and Triton: run it from a checkout.

python -m benchmarks.kernel.gpu

Under TRITON_INTERPRET=1 it rehearses the same steps on the CPU at a tiny size, and stores nothing.
"""

import argparse
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor

from benchmarks.kernel.inputs import HARD_CASES, clusters, image_like, largest_mistake
from benchmarks.kernel.timing import RESULTS, ratio, store, time_in_turns
from vllm_tofu.kernels import gpu, kernel
from vllm_tofu.kernels.kernel import Scanner, fuse, pool, self_check
from vllm_tofu.kernels.rules import Found, search_at_most
from vllm_tofu.kernels.steps import finish

REHEARSAL = triton.knobs.runtime.interpret
DEVICE = "cpu" if REHEARSAL else "cuda"
LENGTH, WIDTH, REPEATS = (12, 64, 1) if REHEARSAL else (3328, 3072, 30)
CHOICES = {
    "panel": (128, 256, 512),
    "chunk": (256, 512, 1024),
    "warps": (1, 2, 4, 8),
    "tokens": (32, 64),
    "columns": (32, 64),
    "stages": (2, 3, 4),
}
# The shipped one, and each that differs from it in one choice.
TUNINGS = [*{replace(gpu.TUNING, **{key: n}): None for key in CHOICES for n in CHOICES[key]}]
TARGET_MS = 2
# Tensor cores round each float32 partial sum towards zero, which adds up over thousands of columns.
TOLERANCE = 1e-4


def check(name: str, tokens: Tensor, tau: float) -> float:
    """Exit unless fusion is right and repeatable, alone and in a batch; return its largest miss."""
    fused = fuse(tokens, tau)
    # The replay's many small launches would slow a sanitizer down.
    mistake = largest_mistake(
        tokens if len(tokens) == LENGTH else tokens.cpu(), tau, fused.assignment
    )
    if not mistake <= TOLERANCE:
        sys.exit(f"{name}: a decision was wrong by a cosine of {mistake:.2g}")
    rows = tokens.double()
    sums = rows.new_zeros(fused.tokens.shape).index_add_(0, fused.assignment, rows)
    means = sums / fused.weights[:, None]
    if not ((fused.tokens - means).norm(dim=1) <= 0.01 * means.norm(dim=1)).all():
        sys.exit(f"{name}: the fused tokens are not their members' means")
    short = tokens[: len(tokens) // 3]
    _, batched, _ = Scanner([short, tokens, short]).assign([tau / 2, tau, tau])
    assert batched is not None
    if not all(map(torch.equal, pool(tokens, batched), fused)):
        sys.exit(f"{name}: a second run, in a batch, gave another result")
    return mistake


def check_hard_cases() -> float:
    worst, ordinary = 0.0, image_like(LENGTH // 4, WIDTH - 5)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for name, harden in HARD_CASES.items():
            tokens = harden(ordinary, dtype).to(DEVICE, dtype)
            worst = max(worst, check(f"{name} in {dtype}", tokens, 0.9))
        print(f"checked {len(HARD_CASES)} cases in {dtype}; the largest miss is {worst:.2g}")
    return worst


def tune(tokens: Tensor, tau: float) -> list[dict[str, Any]]:
    """Time each tuning, the fastest first. All must pass: a race may show under only one."""
    rows = []
    for tuning in TUNINGS[:2] if REHEARSAL else TUNINGS:
        with patch.object(gpu, "TUNING", tuning):
            check(str(tuning), tokens, tau)
            times = time_in_turns({"fusion": lambda: fuse(tokens, tau)}, REPEATS, seconds=1)
        print(tuning, times["fusion"], flush=True)
        rows.append({"tuning": asdict(tuning), **times["fusion"]})
    return sorted(rows, key=lambda row: row["median_ms"])


def find(tokens: Tensor) -> Found:
    (found,) = finish(search_at_most(Scanner([tokens]), [int(0.4 * len(tokens))]))
    assert found
    return found


def measure(tokens: Tensor, tau: float) -> dict[str, dict[str, float]]:
    """Whole calls at the shipped tuning, from the host, with checks and pooling included."""
    batch, long = [tokens] * 8, clusters(LENGTH * 9 // 2, WIDTH, 0.4).to(tokens)

    def fuse_batch() -> None:
        for assignment in Scanner(batch).assign([tau] * len(batch)):
            assert assignment is not None
            pool(tokens, assignment)

    calls = {
        "fusion": lambda: fuse(tokens, tau),
        "search": lambda: pool(tokens, find(tokens).assignment),
        "eight images": fuse_batch,
        f"{len(long)} tokens": lambda: fuse(long, 0.8),
    }
    time_in_turns(calls, repeats=1, seconds=1)
    return time_in_turns(calls, REPEATS, seconds=5)


def run(out: Path, *, check_only: bool) -> None:
    if not REHEARSAL:
        self_check(DEVICE, torch.bfloat16)
    worst = check_hard_cases()
    if check_only:
        find(image_like(LENGTH // 4, WIDTH).to(DEVICE, torch.bfloat16))
        print("the checks passed")
        return
    tokens = image_like(LENGTH, WIDTH).to(DEVICE, torch.bfloat16)
    found = find(tokens)
    tunings, times = tune(tokens, found.tau), measure(tokens, found.tau)
    for name, each in times.items():
        print(name, each)
    print(f"a search costs {ratio(times, 'search', 'fusion')} fusions")
    print(f"shipped: {gpu.TUNING}; fastest: {gpu.Tuning(**tunings[0]['tuning'])}")
    if REHEARSAL:
        print("rehearsal passed; these times are the interpreter's")
        return
    print(f"{LENGTH} × {WIDTH}: {times['fusion']['median_ms']} ms; H100 target {TARGET_MS} ms")
    machine = {"gpu": torch.cuda.get_device_name(), "triton": triton.__version__}
    shape = {"shape": [LENGTH, WIDTH], "dtype": "bfloat16", "kept": found.count / LENGTH}
    store(out, machine=machine, **shape, largest_miss=worst, times=times, tunings=tunings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "kernel-gpu.json")
    parser.add_argument("--check-only", action="store_true", help="for compute-sanitizer")
    args = parser.parse_args()
    if not (REHEARSAL or torch.cuda.is_available()):
        sys.exit("torch sees no GPU; set TRITON_INTERPRET=1 to rehearse on the CPU")
    with patch.object(kernel, "_backend", lambda _: gpu):
        run(args.out, check_only=args.check_only)


if __name__ == "__main__":
    main()
