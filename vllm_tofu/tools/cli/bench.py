"""`vllm-tofu bench`: what fusion does to a running server's speed."""

import argparse
import asyncio
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_server_arguments, add_settings_argument, positive
from vllm_tofu.tools.cli.comparing import (
    add_input_argument,
    add_stock_argument,
    chosen_settings,
    refuse_output_in_input,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_input_argument(parser)
    add_settings_argument(
        parser, "what to compare with stock, such as keep=0.4 or preset=canary (tau=auto)"
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("tofu-bench"),
        metavar="DIR",
        help="where bench.json and bench.png go (%(default)s)",
    )
    add_server_arguments(parser)
    add_stock_argument(parser)
    add("--images", type=positive, metavar="N", help="of a folder in each request (1)")
    add("--rounds", type=positive, default=6, metavar="N", help="turns of each side (%(default)s)")
    add("--requests", type=positive, default=8, metavar="N", help="in each turn (%(default)s)")
    add("--concurrency", type=positive, default=4, metavar="N", help="at once (%(default)s)")
    add("--max-tokens", type=positive, default=16, metavar="N", help="of a reply (%(default)s)")
    add("--devices", type=positive, default=1, metavar="N", help="that the server uses (1)")


def run(args: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.text import Text

    from vllm_tofu.measure.client import connect
    from vllm_tofu.measure.inputs import is_log, load_queries
    from vllm_tofu.measure.journal import write_whole
    from vllm_tofu.measure.sampling import mixed
    from vllm_tofu.measure.setting import stock_setting
    from vllm_tofu.tools.bench import report
    from vllm_tofu.tools.bench.comparison import Load, Speeds, compare, group_images, labelled

    if args.requests < args.concurrency:
        raise TofuError(f"--concurrency {args.concurrency} needs at least as many --requests")
    if args.images and not args.questions.is_dir():
        raise TofuError("--images is for a folder; a file names its own images")
    refuse_output_in_input(args)
    settings = labelled(chosen_settings(args), stock_setting(args.stock))
    load = Load.model_validate(args, from_attributes=True)
    needed = load.rounds * (load.requests + 1)
    # Only the first few are sent, and files are often sorted by kind.
    queries = mixed(load_queries(args.questions, limit=needed if is_log(args.questions) else None))
    bodies = group_images(queries, args.images) if args.images else [q.body for q in queries]

    async def bench() -> Speeds:
        async with connect(args.url, args.model) as client:
            args.output.mkdir(parents=True, exist_ok=True)  # Fails now, not after the timing.
            return await compare(client, bodies, settings, load)

    results = asyncio.run(bench())
    console = Console()
    report.show(results, console)
    write_whole(args.output / "bench.json", results.model_dump_json(indent=1) + "\n")
    report.draw(results, args.output / "bench.png")
    console.print(Text(f"See bench.json and bench.png in {args.output}"))
