"""Time the CPU kernel against two torch loops, and a search against one fusion.

python -m benchmarks.kernel.cpu [headline sweep long search]
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernel.inputs import clusters, image_like
from benchmarks.kernel.timing import RESULTS, ratio, store, time_in_turns
from vllm_tofu.kernels import cpu
from vllm_tofu.kernels.kernel import Fused, Scanner, fuse, pool, self_check
from vllm_tofu.kernels.rules import Found, search_at_most
from vllm_tofu.kernels.steps import finish

Row = dict[str, Any]


def literal_loop(tokens: Tensor, tau: float, cache_units: bool = False) -> Tensor:
    """Algorithm 1 as one would write it in torch, with the output allocated once."""
    tokens = tokens.float()
    means, units = torch.empty_like(tokens), torch.empty_like(tokens)
    weights: list[int] = []
    assignment = []
    for token in tokens:
        row = kept = len(weights)
        if kept:
            if cache_units:
                cosines = units[:kept] @ (token / token.norm())
            else:
                cosines = torch.cosine_similarity(token[None], means[:kept])
            best, closest = cosines.max(0)
            row = int(closest) if float(best) > tau else kept
        if row == kept:
            means[row] = token
            weights.append(1)
        else:
            means[row] = (means[row] * weights[row] + token) / (weights[row] + 1)
            weights[row] += 1
        if cache_units:
            units[row] = means[row] / means[row].norm()
        assignment.append(row)
    return torch.tensor(assignment)


def find(tokens: Tensor, keep: float) -> Found:
    (found,) = finish(search_at_most(Scanner([tokens]), [int(keep * len(tokens))]))
    assert found
    return found


def make(
    kind: str, length: int, width: int, keep: float, dtype: torch.dtype
) -> tuple[Tensor, float]:
    """Tokens, and the τ at which they keep about the share `keep`."""
    if kind == "clusters":
        return clusters(length, width, keep).to(dtype), 0.8
    tokens = image_like(length, width).to(dtype)
    return tokens, find(tokens, keep).tau


def describe(kind: str, tokens: Tensor, fused: Fused) -> Row:
    dtype = str(tokens.dtype).removeprefix("torch.")
    kept = round(len(fused.tokens) / len(tokens), 3)
    return {"input": kind, "shape": [*tokens.shape], "dtype": dtype, "kept": kept}


def against_loops(kind: str, tokens: Tensor, tau: float, literal: bool = False) -> Row:
    fused, looped = fuse(tokens, tau), {}
    calls = {
        "kernel": lambda: fuse(tokens, tau),
        "cached": lambda: looped.update(cached=literal_loop(tokens, tau, cache_units=True)),
    }
    if literal:
        calls["literal"] = lambda: looped.update(literal=literal_loop(tokens, tau))
    times = time_in_turns(calls, repeats=15, seconds=3 if literal else 0.5)
    return describe(kind, tokens, fused) | {
        "speedup": {name: ratio(times, name, "kernel") for name in looped},
        "same_assignment": all(torch.equal(each, fused.assignment) for each in looped.values()),
        "times": times,
    }


def headline() -> Iterator[Row]:
    for kind, dtype in (
        ("clusters", torch.float32),
        ("image-like", torch.float32),
        ("image-like", torch.bfloat16),
    ):
        yield against_loops(kind, *make(kind, 3328, 3072, 0.4, dtype), literal=True)


def sweep() -> Iterator[Row]:
    for shape in product((64, 256, 1024, 3328), (576, 3072), (0.05, 0.4, 0.95)):
        yield against_loops("image-like", *make("image-like", *shape, torch.bfloat16))


def long() -> Iterator[Row]:
    for width, keep in ((576, 0.05), (576, 0.4), (576, 0.95), (3072, 0.05), (3072, 0.4)):
        yield against_loops("image-like", *make("image-like", 15000, width, keep, torch.bfloat16))


def search() -> Iterator[Row]:
    shapes, keeps = ((256, 3072), (640, 576), (3328, 3072)), (0.1, 0.25, 0.4, 0.6, 0.8)
    for (length, width), seed in product(shapes, (10, 20, 30)):
        tokens = image_like(length, width, seed).bfloat16()
        yield from (against_fusion("image-like", tokens, keep) for keep in keeps)
    tokens = clusters(3328, 3072, 0.05).bfloat16()
    yield from (against_fusion("clusters", tokens, keep) for keep in keeps)


def against_fusion(kind: str, tokens: Tensor, keep: float) -> Row:
    tau = find(tokens, keep).tau
    calls = {
        "search": lambda: pool(tokens, find(tokens, keep).assignment),
        "fusion": lambda: fuse(tokens, tau),
    }
    times = time_in_turns(calls, repeats=9, seconds=0.4)
    cost = ratio(times, "search", "fusion")
    return describe(kind, tokens, fuse(tokens, tau)) | {"keep": keep, "cost": cost, "times": times}


PARTS = {part.__name__: part for part in (headline, sweep, long, search)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PARTS], metavar="PART")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON files")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        sys.exit(f"no part is called {unknown.pop()}: choose from {', '.join(PARTS)}")
    self_check("cpu", torch.bfloat16)
    isa = torch.backends.cpu.get_cpu_capability().lower()
    machine = {
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "isa": isa,
        "threads": torch.get_num_threads(),
        "screen": "bfloat16" if cpu.screen_dtype() == cpu.BFLOAT16 else "float32",
    }
    for part in args.parts:
        rows = []
        for row in PARTS[part]():
            rows.append(row)
            medians = {name: times["median_ms"] for name, times in row["times"].items()}
            print(*(value for key, value in row.items() if key != "times"), medians, flush=True)
        store(args.out / f"kernel-{isa}-{part}.json", machine=machine, rows=rows)


if __name__ == "__main__":
    main()
