"""The CPU time that the two trips take outside the worker: python -m benchmarks.serving.trips

The model has Qwen3-VL-8B's patches and rows, and next to no layers. As on one GPU, the worker is
the core's main thread, so the core's share is that of its other threads. With --own-process the
worker is apart, as under tensor parallelism, and rows pass between the two. Linux only.
"""

import argparse
import asyncio
from pathlib import Path

import psutil
from PIL import Image
from rich.console import Console

from benchmarks.serving.common import QUESTION, RESULTS, store
from benchmarks.serving.rows import chat, take_turns
from tests.checkpoints import checkpoint
from tests.server import PICTURES, serve
from vllm_tofu.measure.client import connect
from vllm_tofu.measure.setting import STOCK, parse_setting
from vllm_tofu.tools.bench.rounds import Spread
from vllm_tofu.tools.bench.timing import send

ROUNDS, SIDES = 9, (STOCK, "tau=1")


def milliseconds(pid: int, *, main_thread: bool) -> float:
    tasks = (t for t in Path(f"/proc/{pid}/task").iterdir() if main_thread or t.name != str(pid))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e6


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--own-process", action="store_true")
    apart = parser.parse_args().own_process
    # With this at 1, vLLM gives a CPU's worker a process of its own.
    env = {"OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(apart))}
    flags = "--dtype", "float32", "--max-model-len", 4096
    prompt = [Image.open(PICTURES[0]).resize((2048, 1664)), QUESTION]
    with serve(checkpoint("qwen3-vl-8b-widths"), *flags, env=env) as server:
        children = psutil.Process(server.pid).children()
        (core,) = (child.pid for child in children if "EngineCore" in " ".join(child.cmdline()))

        def used() -> tuple[float, float]:
            return milliseconds(server.pid, main_thread=True), milliseconds(core, main_thread=False)

        async with connect(server.url) as client:

            async def measure(side: str) -> list[float]:
                request, before = chat(client, prompt, parse_setting(side), 1), used()
                assert (await send(client, request)).tofu.tokens_in == 3328
                await asyncio.sleep(0.1)
                return [after - start for start, after in zip(before, used(), strict=True)]

            await take_turns("Warming up", measure, SIDES, 2)
            found = await take_turns("Trips", measure, SIDES, ROUNDS)
    pairs = list(zip(*(found[side] for side in SIDES), strict=True))
    added = {
        "front end": Spread.of(fused[0] - stock[0] for stock, fused in pairs),
        "core": Spread.of(fused[1] - stock[1] for stock, fused in pairs),
        "both": Spread.of(sum(fused) - sum(stock) for stock, fused in pairs),
    }
    for where, spread in added.items():
        Console(markup=False).print(f"{where}: {spread:.1f} ms more than stock")
    store(RESULTS / f"serving-trips{'-apart' * apart}.json", added_ms=added, samples=found)


if __name__ == "__main__":
    asyncio.run(main())
