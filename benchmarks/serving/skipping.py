"""What leaving pixels unencoded buys on large models: python -m benchmarks.serving.skipping

The models are generated, and their profiles are written here, so nothing is said about answers.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
from rich.console import Console

from benchmarks.serving.common import QUESTION, options, squares, store
from benchmarks.serving.rows import SETTLE_SECONDS, Bench, Row, row, table, take_turns
from tests.checkpoints import checkpoint, serve_flags
from tests.models.skipping import profile_with, rating_of_zeros
from tests.server import PICTURES, ROOT, serve
from tests.serving.support import clip
from vllm_tofu.measure.client import Client, connect
from vllm_tofu.measure.setting import Setting
from vllm_tofu.profiles.format import ModelIdentity, Skipping
from vllm_tofu.tools.bench.timing import Request, Timing, send, streamed

FRAMES, SIDE = 32, 448


def profile_flags(folder: Path, name: str, width: int, skipping: Skipping) -> list[object]:
    (architecture,) = json.loads((checkpoint(name) / "config.json").read_text())["architectures"]
    model = ModelIdentity(name=str(checkpoint(name)), architecture=architecture, weights=None)
    path = folder / "profile.json"
    path.write_text(profile_with(skipping, model, width).model_dump_json())
    return ["--tofu-config.profile", path]


def by_keep_alone(width: int) -> Skipping:
    """Under `keep`, just enough tiles are encoded. No detail is allowed to force one."""
    return Skipping(rating=rating_of_zeros(width), max_detail=9)


async def tiles(folder: Path, rounds: int, flags: list[str]) -> list[Row]:
    name, width = "internvl-8b-proportions", 1024
    profile = profile_flags(folder, name, width, by_keep_alone(width))
    command = [checkpoint(name), *serve_flags(name), "--max-model-len", 8192, *flags]
    with serve(*command, *profile) as server:
        async with connect(server.url) as client:
            bench = await Bench.warmed_up(client, [*squares(folder, 6, 672), QUESTION])
            (found,) = await bench.throughput(rounds)
    return [found.model_copy(update={"what": f"{found.what}, tiles skipped", "target": "≥ 2.4"})]


def still_clip() -> list[Image.Image]:
    """A ball crosses a photo."""
    with Image.open(PICTURES[0]) as photo:
        frames = [ImageOps.fit(photo, (SIDE, SIDE)) for _ in range(FRAMES)]
    for number, frame in enumerate(frames):
        ImageDraw.Draw(frame).circle((40 + 12 * number, 300), 32, "red")
    return frames


async def frames(folder: Path, rounds: int, flags: list[str]) -> list[Row]:
    name = "qwen3-vl-8b-proportions"
    command = [checkpoint(name), "--max-model-len", 4096, "--skip-mm-profiling", *flags]
    prompt = [{"type": "text", "text": QUESTION}, clip(still_clip())]

    def request(client: Client, setting: Setting) -> Request:
        # A setting is written into the body, so each request needs its own.
        return streamed(client, {"messages": [{"role": "user", "content": prompt}]}, setting, 1)

    with serve(*command, *profile_flags(folder, name, 2048, Skipping(clip_change=0.02))) as ours:
        async with connect(ours.url) as client:
            saved = (await send(client, request(client, {}))).tofu
            pruning = ["--video-pruning-rate", 1 - saved.tokens_out / saved.tokens_in]
            pruning += ["--worker-cls", "benchmarks.serving.pruning_worker.PruningWorker"]
            with serve(*command, *pruning, plugin=False, env={"PYTHONPATH": str(ROOT)}) as theirs:
                async with connect(theirs.url) as other:
                    sides = {
                        "stock": (client, {"tau": "off"}),
                        "--video-pruning-rate": (other, {}),
                        "skipping": (client, {}),
                    }

                    async def measure(side: str) -> Timing:
                        asked, setting = sides[side]
                        await asyncio.sleep(SETTLE_SECONDS)
                        return await send(asked, request(asked, setting))

                    await take_turns("Warming up", measure, sides, 1)
                    found = await take_turns("A still clip", measure, sides, rounds)
    times = {side: [each.first_token for each in found[side]] for side in sides}
    lengths = {side: found[side][0].prompt_tokens for side in sides}
    return [
        row(
            f"first token sooner than {side}: {lengths['skipping']} to {lengths[side]} tokens",
            target,
            {key: times[key] for key in (side, "skipping")},
        )
        for side, target in (("stock", ""), ("--video-pruning-rate", "≥ 2"))
    ]


async def main() -> None:
    parts = {"tiles": tiles, "frames": frames}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = options(parser, rounds=6)
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            rows = await parts[part](Path(folder), args.rounds, args.flags)
        Console().print(table(rows))
        store(args.output / f"serving-skipping-{part}.json", flags=args.flags, rows=rows)


if __name__ == "__main__":
    asyncio.run(main())
