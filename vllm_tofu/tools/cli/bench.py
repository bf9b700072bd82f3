"""`vllm-tofu bench`: what fusion does to a running server's speed."""

import argparse
import asyncio
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_server_arguments, add_settings_argument, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("questions", type=Path, help="a folder of images, or a JSONL file of questions")
    add_settings_argument(
        parser, "what to compare with stock, such as keep=0.4 or tau=0.9,scope=request (tau=auto)"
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
    add("--images", type=positive, metavar="N", help="of a folder in each request (1)")
    add("--rounds", type=positive, default=5, metavar="N", help="turns of each side (%(default)s)")
    add("--requests", type=positive, default=8, metavar="N", help="in each turn (%(default)s)")
    add("--concurrency", type=positive, default=4, metavar="N", help="at once (%(default)s)")
    add("--max-tokens", type=positive, default=16, metavar="N", help="of a reply (%(default)s)")


def run(args: argparse.Namespace) -> None:
    asyncio.run(_bench(args))


async def _bench(args: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.text import Text

    from vllm_tofu.measure.client import connect
    from vllm_tofu.measure.journal import write_whole
    from vllm_tofu.measure.questions import load_questions
    from vllm_tofu.tools.bench import report
    from vllm_tofu.tools.bench.comparison import Load, Parts, compare, group_images

    if args.requests < args.concurrency:
        raise TofuError(f"--concurrency {args.concurrency} needs at least as many --requests")
    questions = load_questions(args.questions)
    prompts: list[Parts]
    if args.questions.is_dir():
        if args.output.resolve().is_relative_to(args.questions.resolve()):
            raise TofuError("--output is inside the folder of images; its plot would become one")
        prompts = group_images(questions, args.images or 1)
    elif args.images:
        raise TofuError("--images is for a folder; a questions file names its own images")
    else:
        prompts = [question.parts() for question in questions]
    load = Load.model_validate(args, from_attributes=True)

    async with connect(args.url, args.model) as client:
        args.output.mkdir(parents=True, exist_ok=True)  # Fails now, not after the timing.
        results = await compare(client, prompts, args.settings or ["tau=auto"], load)

    console = Console()
    report.show(results, console)
    write_whole(args.output / "bench.json", results.model_dump_json(indent=1) + "\n")
    report.draw(results, args.output / "bench.png")
    console.print(Text(f"See bench.json and bench.png in {args.output}"))
