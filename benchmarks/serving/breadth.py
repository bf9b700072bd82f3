"""Times each interface, stock beside fused: python -m benchmarks.serving.breadth

The models are tiny, so their own time hides nothing of what the plugin adds.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.serving import memory
from benchmarks.serving.cases import Case, cases, log
from benchmarks.serving.common import QUESTION, options, squares, store
from benchmarks.serving.skipping import by_keep_alone, profile_flags
from tests.checkpoints import checkpoint, serve_flags
from tests.models.families import FAMILIES
from tests.server import engine_environment, serve
from vllm_tofu.measure.client import Client, connect, user_message
from vllm_tofu.tools.bench.rounds import Spread, interleave
from vllm_tofu.tools.cli import COMMANDS

# Presets, because not every route carries `vllm_xargs`.
SIDES = {"stock": {"tau": "off"}, "fused": {"keep": 0.4}}
TINY = "internvl"
COMMAND = str(Path(sys.executable).with_name("vllm-tofu"))


class Row(BaseModel):
    what: str
    seconds: dict[str, list[float]]
    ratio: Spread
    """The second side's time over the first's."""
    mib: dict[str, dict[str, list[tuple[int, int]]]]
    """By side and process: the resident size before each round, and its peak in that round."""


async def compare(
    what: str,
    sides: Mapping[str, Callable[[int], Callable[[], Awaitable]]],
    rounds: int,
    processes: Mapping[str, int],
    warm_up: int = 1,
) -> Row:
    """A side prepares a round's work, untimed. The rounds that warm up come first."""

    async def measure(side: str, number: int) -> tuple[float, dict]:
        work = sides[side](number)
        with memory.watching(processes) as sizes:
            start = time.perf_counter()
            await work()
            seconds = time.perf_counter() - start
        return seconds, sizes

    turns = {side: partial(measure, side) for side in sides}
    found = await interleave(what, turns, warm_up + rounds)
    seconds = {side: [taken for taken, _ in found[side][warm_up:]] for side in sides}
    mib = {
        side: {name: [sizes[name] for _, sizes in found[side]] for name in processes}
        for side in sides
    }
    baseline, ours = seconds.values()
    return Row(what=what, seconds=seconds, ratio=Spread.of_ratios(ours, baseline), mib=mib)


def tiny_server(args: argparse.Namespace, *flags: object):
    return serve(checkpoint(TINY), *serve_flags(TINY), *flags, *args.flags)


async def served(folder: Path, args: argparse.Namespace, *flags: object) -> list[Row]:
    def prepare(client: Client, case: Case, side: str, number: int) -> Callable[[], Awaitable]:
        route, body = case(number)
        return partial(client.post, route, json.dumps(body | {"model": side}).encode())

    presets = ["--served-model-name", *SIDES, "--tofu-config.presets", json.dumps(SIDES)]
    with tiny_server(args, *presets, *flags) as server:
        processes = memory.parts_of_server(server.pid)
        async with connect(server.url) as client:
            return [
                await compare(
                    what,
                    {side: partial(prepare, client, case, side) for side in SIDES},
                    args.rounds,
                    processes,
                )
                for what, case in cases(folder).items()
            ]


async def skipping(folder: Path, args: argparse.Namespace) -> list[Row]:
    """The same requests under a profile, so that `keep` leaves tiles out."""
    return await served(folder, args, *profile_flags(folder, TINY, 128, by_keep_alone(128)))


async def offline(folder: Path, args: argparse.Namespace) -> list[Row]:
    os.environ.update(engine_environment(), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import SamplingParams

    from tests.models.engine import Engine, engine_for

    images = squares(folder, 8, 336)

    def prepare(engine: Engine, side: str, number: int) -> Callable[[], Awaitable]:
        chats = [[user_message([image, QUESTION], unique=True)] for image in images]
        extra_args = {f"tofu_{key}": value for key, value in SIDES[side].items()}
        params = SamplingParams(max_tokens=1, extra_args=extra_args)

        async def work() -> None:
            engine.llm.chat(chats, params, use_tqdm=False)

        return work

    rows = []
    for family in args.families:
        engine = engine_for(family)
        sides = {side: partial(prepare, engine, side) for side in SIDES}
        rows.append(await compare(f"LLM, {family}", sides, args.rounds, {"worker": os.getpid()}))
    return rows


def process(*arguments: object) -> Callable[[], Awaitable]:
    words, env = list(map(str, arguments)), os.environ | engine_environment()

    def run() -> None:
        done = subprocess.run(words, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{words} failed: {done.stderr[-2000:]}")

    return partial(asyncio.to_thread, run)


async def commands(folder: Path, args: argparse.Namespace) -> list[Row]:
    def prepare(arguments: list[str], number: int) -> Callable[[], Awaitable]:
        return process(*arguments)

    def python(code: str) -> list[str]:
        return [sys.executable, "-c", code]

    bare = python("pass")
    pairs = {
        "import vllm_tofu": (bare, python("import vllm_tofu")),
        "import fuse, against torch": (
            python("import torch"),
            python("from vllm_tofu import fuse"),
        ),
        "vllm-tofu --help": (bare, [COMMAND, "--help"]),
        **{f"{name} --help": (bare, [COMMAND, name, "--help"]) for name in COMMANDS},
    }
    return [
        await compare(
            what,
            {"python": partial(prepare, bare), "ours": partial(prepare, ours)},
            args.rounds,
            {},
        )
        for what, (bare, ours) in pairs.items()
    ]


async def tools(folder: Path, args: argparse.Namespace) -> list[Row]:
    """`check` beside its own start, and the others at a usual size and at ten times that."""
    rows, pictures = [], squares(folder, 8, 448)

    def evaluate(url: str, source: Path, number: int) -> Callable[[], Awaitable]:
        options = ["--url", url, "--limit", 10, "-o", folder / f"{source.stem}-{number}"]
        return process(COMMAND, "eval", source, *options)

    def calibrate(images: Path, number: int) -> Callable[[], Awaitable]:
        options = ["-o", folder / f"{images.name}-{number}/profile.json", "--tolerance", 0.3]
        engine = [*serve_flags(TINY), *args.flags]
        return process(COMMAND, "calibrate", checkpoint(TINY), images, *options, "--", *engine)

    with tiny_server(args) as server:
        check = {
            "its start": lambda _: process(COMMAND, "check", "--help"),
            "check": lambda _: process(COMMAND, "check", "--url", server.url, "-o", folder / "md"),
        }
        rows.append(await compare("check", check, args.rounds, {}))
        logs = {
            f"{n} lines": partial(evaluate, server.url, log(pictures, n)) for n in (3000, 30000)
        }
        rows.append(await compare("eval, 10 requests of a tenfold log", logs, args.rounds, {}))
    sets = {}
    for count in (8, 80):
        (images := folder / f"{count} images").mkdir()
        squares(images, count, 448)
        sets[images.name] = partial(calibrate, images)
    # Each run starts an engine and takes minutes, so there is one round and no warming up.
    return [*rows, await compare("calibrate, tenfold images", sets, 1, {}, warm_up=0)]


def table(rows: list[Row]) -> Table:
    def rises(row: Row, process: str) -> str:
        sizes = (side.get(process) for side in row.mib.values())
        return ", ".join(str(max(peak - start for start, peak in s)) for s in sizes if s)

    result = Table(
        *(
            "what",
            "baseline ms",
            "ours ms",
            f"time ratio [{rows[0].ratio.kind}]",
            "front end",
            "worker",
        ),
        caption="Memory: the largest rise in MiB during a request, stock and fused.",
        box=box.SIMPLE_HEAD,
    )
    for row in rows:
        times = (f"{1000 * Spread.of(side).median:.0f}" for side in row.seconds.values())
        cells = (
            row.what,
            *times,
            f"{row.ratio:.2f}",
            rises(row, "front end"),
            rises(row, "worker"),
        )
        result.add_row(*map(Text, cells))
    return result


async def main() -> None:
    parts = {part.__name__: part for part in (commands, served, skipping, tools, offline)}
    families = [family.checkpoint for family in FAMILIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    args = options(parser, rounds=3)
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            rows = await parts[part](Path(folder), args)
        Console().print(table(rows))
        store(args.output / f"breadth-{part}.json", flags=args.flags, rows=rows)


if __name__ == "__main__":
    asyncio.run(main())
