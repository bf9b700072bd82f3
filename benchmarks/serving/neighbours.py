"""What others pay for a huge request, and for the audit: python -m benchmarks.serving.neighbours"""

import argparse
import asyncio
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

from rich.console import Console

from benchmarks.serving.common import QUESTION, options, squares, store
from benchmarks.serving.rows import Row, chat, row, table, take_turns, text
from tests.checkpoints import checkpoint, serve_flags
from tests.server import Server, serve
from vllm_tofu.measure.client import Client, Part, connect
from vllm_tofu.measure.setting import STOCK, parse_setting
from vllm_tofu.tools.bench.comparison import gaps
from vllm_tofu.tools.bench.timing import follow, send, send_all, wall_time

IMAGES, AUDITED_SHARE, REQUESTS = 200, 0.01, 100
AS_ONE = "keep=0.4,scope=request"
SIDES = ("audit", "no audit")


def tiny(*flags: object):
    return serve(checkpoint("internvl"), *serve_flags("internvl"), "--dtype", "float32", *flags)


async def longest_pause(client: Client, pictures: list[Part], rounds: int) -> Row:
    async def measure(side: str) -> float:
        large = chat(client, pictures, parse_setting(side), 1)
        async with aclosing(follow(client, text(client, 32, 30_000))) as stream:
            user, sent = await anext(stream), asyncio.create_task(send(client, large))
            async for _ in stream:
                if sent.done():
                    sent.result()
                    return max(gaps([user]))
        raise RuntimeError("the text user finished before the images did")

    found = await take_turns("Longest pause", measure, [AS_ONE, STOCK], rounds)
    return row(f"another user's longest pause, {IMAGES} images", "≤ 2", found)


async def audit_at_full_load(clients: dict[str, Client], prompt: list[Part], rounds: int) -> Row:
    async def measure(side: str) -> float:
        await asyncio.sleep(1.5)  # The other server's worker spins for a second.
        requests = [chat(clients[side], prompt, {}, 16) for _ in range(REQUESTS)]
        return wall_time(await send_all(clients[side], requests, 4))

    for side in SIDES:
        await measure(side)
    found = await take_turns("Audit", measure, SIDES, rounds)
    return row(f"time under load, audit {AUDITED_SHARE}", "≤ 1.03", found)


async def audit_alone(server: Server, client: Client, prompt: list[Part], rounds: int) -> Row:
    """A hundredth of this is what auditing 1 % costs if none of it is dropped."""
    times: dict[str, list[float]] = {"audit": [], "request": []}
    for number in range(1, rounds + 2):
        times["request"].append((await send(client, chat(client, prompt, {}, 16))).latency)
        started = time.perf_counter()
        while server.metric("tofu_audit_divergence_count") < number:
            if time.perf_counter() - started > 120:
                raise RuntimeError("the audit was dropped")
            await asyncio.sleep(0.05)
        times["audit"].append(time.perf_counter() - started)
    return row("one audit, in requests' times", "≤ 3", {k: v[1:] for k, v in times.items()})


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    args = options(parser, rounds=6)
    long = ["--max-model-len", 32768, "--limit-mm-per-prompt.video", 0, *args.flags]
    with tempfile.TemporaryDirectory() as folder:
        pictures = [*squares(Path(folder), 40, 224) * (IMAGES // 40), QUESTION]
        prompt = [*squares(Path(folder), 1, 448), QUESTION]
        with tiny(*long) as plain, tiny(*long, "--tofu-config.audit", AUDITED_SHARE) as audited:
            async with connect(plain.url) as without, connect(audited.url) as with_audit:
                clients = dict(zip(SIDES, (with_audit, without), strict=True))
                # First, while both servers have done the same: a used one is faster.
                rows = [await audit_at_full_load(clients, prompt, args.rounds)]
                rows.append(await longest_pause(without, pictures, args.rounds))
        with tiny(*long, "--tofu-config.audit", 1) as server:
            async with connect(server.url) as client:
                rows.append(await audit_alone(server, client, prompt, args.rounds))
    Console().print(table(rows))
    store(args.output / "serving-neighbours.json", model="internvl", flags=args.flags, rows=rows)


if __name__ == "__main__":
    asyncio.run(main())
