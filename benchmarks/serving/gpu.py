"""The plugin at a GPU's speed: python -m benchmarks.serving.gpu

The models have their real sizes and seeded weights, so nothing is said about answers.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import torch
from rich.console import Console

from benchmarks.serving.common import QUESTION, options, squares, store
from benchmarks.serving.rows import Bench, Row, table
from benchmarks.serving.skipping import by_keep_alone, profile_flags
from tests.checkpoints import checkpoint, serve_flags
from tests.checkpoints.loader import SEEDED
from tests.server import ROOT, serve
from vllm_tofu.measure.client import connect

FLAGS = [
    *("--load-format", SEEDED, "--worker-extension-cls", "tests.checkpoints.loader.Extension"),
    *("--no-enforce-eager", "--max-cudagraph-capture-size", 32, "--max-model-len", 8192),
    *("--gpu-memory-utilization", 0.4, "--limit-mm-per-prompt.video", 0),
    # One cannot decode and resize pictures as fast as a GPU takes them.
    *("--api-server-count", 4),
]
CONCURRENCY = 32
# Each with a picture's side, and the profile's width if the model has tiles to skip.
MODELS = {"internvl-8b": (1344, 4096), "qwen3-vl-8b": (1824, None)}


async def measure(name: str, folder: Path, rounds: int, flags: list[str]) -> list[Row]:
    side, width = MODELS[name]
    profile = profile_flags(folder, name, width, by_keep_alone(width)) if width else []
    others = ["keep=0.4,skip=false"] if width else []
    command = [checkpoint(name), *serve_flags(name), *FLAGS, *profile, *flags]
    with serve(*command, env={"PYTHONPATH": str(ROOT)}) as server:
        async with connect(server.url) as client:
            bench = await Bench.warmed_up(client, [*squares(folder, 1, side), QUESTION])
            await bench.throughput(1, ["tau=1", *others], CONCURRENCY)
            rows = await bench.first_token(rounds, ["tau=1", *others])
            return rows + await bench.throughput(rounds // 3 + 1, ["tau=1", *others], CONCURRENCY)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = options(parser, rounds=12)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            rows = await measure(name, Path(folder), args.rounds, args.flags)
        Console().print(table(rows))
        path = args.output / f"serving-gpu-{name}.json"
        store(path, gpu=torch.cuda.get_device_name(), flags=args.flags, rows=rows)


if __name__ == "__main__":
    asyncio.run(main())
