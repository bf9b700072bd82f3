"""Measures every serving target: python -m benchmarks.serving [--model smolvlm]"""

import argparse
import asyncio
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from rich.console import Console

from benchmarks.serving.common import QUESTION, options, squares, store
from benchmarks.serving.rows import Bench, Row, table
from tests.checkpoints import checkpoint, serve_flags
from tests.server import serve
from vllm_tofu.measure.client import connect

GENERATED = "internvl-8b-proportions"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

Parts = AsyncIterator[list[Row]]


async def on_generated(folder: Path, rounds: int, flags: list[str]) -> Parts:
    # InternVL2-8B cuts 1344 pixels into as many tiles as this model cuts 672.
    prompt = [*squares(folder, 6, 672), QUESTION]
    command = [checkpoint(GENERATED), *serve_flags(GENERATED), "--max-model-len", 8192, *flags]
    with serve(*command) as server, serve(*command, plugin=False) as plain:
        async with connect(server.url) as client, connect(plain.url) as plain_client:
            bench = await Bench.warmed_up(client, prompt)
            yield await bench.first_token(rounds, ["tau=1"])
            for measure in (bench.throughput, bench.capacity, bench.neighbours):
                yield await measure(max(1, rounds // 2))
            yield await bench.against_plain(plain_client, rounds)


async def on_smolvlm(folder: Path, rounds: int, flags: list[str]) -> Parts:
    prompt = [*squares(folder, 1, 1024), QUESTION]
    resolution = ["--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}']
    with serve(SMOLVLM, *resolution, *flags) as server:
        async with connect(server.url) as client:
            bench = await Bench.warmed_up(client, prompt)
            yield await bench.first_token(rounds, ["tau=auto"])


async def main() -> None:
    models = {GENERATED: on_generated, "smolvlm": on_smolvlm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models, default=GENERATED)
    args = options(parser, rounds=6)
    path, rows = args.output / f"serving-{args.model}.json", []
    with tempfile.TemporaryDirectory() as folder:
        async for part in models[args.model](Path(folder), args.rounds, args.flags):
            rows += part
            # A run is long, and one that is stopped keeps what it has measured.
            store(path, model=args.model, flags=args.flags, rows=rows)
    Console().print(table(rows))


if __name__ == "__main__":
    asyncio.run(main())
