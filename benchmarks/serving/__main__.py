"""Measures every serving target: python -m benchmarks.serving [--model smolvlm]"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from rich.console import Console

from benchmarks.serving.common import QUESTION, RESULTS, squares, store
from benchmarks.serving.rows import Bench, Row, table
from tests.checkpoints import checkpoint, serve_flags
from tests.server import serve
from vllm_tofu.measure.client import connect
from vllm_tofu.tools.cli.arguments import positive

GENERATED = "internvl-8b-proportions"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


async def on_generated(folder: Path, rounds: int) -> list[Row]:
    # InternVL2-8B cuts 1344 pixels into as many tiles as this model cuts 672.
    prompt = [*squares(folder, 6, 672), QUESTION]
    command = [checkpoint(GENERATED), *serve_flags(GENERATED), "--max-model-len", 8192]
    with serve(*command) as server, serve(*command, plugin=False) as plain:
        async with connect(server.url) as client, connect(plain.url) as plain_client:
            bench = await Bench.warmed_up(client, prompt)
            rows = await bench.first_token(rounds, ["tau=1"])
            for measure in (bench.throughput, bench.capacity, bench.neighbours):
                rows += await measure(max(1, rounds // 2))
            return rows + await bench.against_plain(plain_client, rounds)


async def on_smolvlm(folder: Path, rounds: int) -> list[Row]:
    prompt = [*squares(folder, 1, 1024), QUESTION]
    with serve(SMOLVLM, "--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}') as server:
        async with connect(server.url) as client:
            bench = await Bench.warmed_up(client, prompt)
            return await bench.first_token(rounds, ["tau=auto"])


async def main() -> None:
    models = {GENERATED: on_generated, "smolvlm": on_smolvlm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models, default=GENERATED)
    parser.add_argument("--rounds", type=positive, default=7, help="half as many under load (7)")
    parser.add_argument("--output", type=Path, default=RESULTS, metavar="DIR")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = await models[args.model](Path(folder), args.rounds)
    Console().print(table(rows))
    store(args.output / f"serving-{args.model}.json", model=args.model, rows=rows)


if __name__ == "__main__":
    asyncio.run(main())
