"""`vllm-tofu eval`: what fusion does to a running server's answers."""

import argparse
import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_server_arguments, add_settings_argument, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("questions", type=Path, help="a JSONL file of questions, or a folder of images")
    add_settings_argument(
        parser,
        "what to compare with stock, such as tau=0.9,scope=request, method=random,tau=auto "
        "or method=smaller,size=1024 (tau=auto)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("tofu-eval"),
        metavar="DIR",
        help="where results go; the same folder resumes (%(default)s)",
    )
    add_server_arguments(parser)
    add("--limit", type=positive, metavar="N", help="ask only N questions of each task")
    add("--max-tokens", type=positive, default=128, metavar="N", help="of a reply (%(default)s)")
    add("--concurrency", type=positive, default=1, metavar="N", help="requests at once (1)")
    add("--prompt", help="the question to ask about each image of a folder")
    add("--interleave", action="store_true", help="the input is LLaVA-Interleave Bench's folder")
    add("--judge", metavar="URL", help="an LLM server that marks the replies; $JUDGE_API_KEY")
    add("--judge-model", metavar="MODEL", help="the judge's served name (the first that it lists)")
    add(
        "--report-only",
        action="store_true",
        help="ask the server nothing: report on the replies in the output folder",
    )


def run(args: argparse.Namespace) -> None:
    asyncio.run(_evaluate(args))


async def _evaluate(args: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.text import Text

    from vllm_tofu.measure.client import connect
    from vllm_tofu.measure.questions import DEFAULT_PROMPT, load_questions, sample
    from vllm_tofu.tools.evaluation.folder import open_folder
    from vllm_tofu.tools.evaluation.report import show
    from vllm_tofu.tools.evaluation.results import Weighting
    from vllm_tofu.tools.evaluation.variants import plan
    from vllm_tofu.tools.interleave import load_interleave

    if args.judge_model and not args.judge:
        raise TofuError("--judge-model needs --judge URL")
    variants = plan(args.settings or ["tau=auto"])
    if args.interleave:
        questions = load_interleave(args.questions)
    elif args.questions.is_dir() and args.output.resolve().is_relative_to(args.questions.resolve()):
        raise TofuError("--output is inside the folder of images, where its plot would become one")
    else:
        questions = load_questions(args.questions, args.prompt or DEFAULT_PROMPT)
    questions = sample(questions, args.limit or len(questions))

    async with AsyncExitStack() as stack:
        client = judge = None
        if not args.report_only:
            client = await stack.enter_async_context(connect(args.url, args.model))
        if args.judge:
            judging = connect(args.judge, args.judge_model, "JUDGE_API_KEY")
            judge = await stack.enter_async_context(judging)
        folder = stack.enter_context(open_folder(args.output))
        if client:
            await folder.ask(client, questions, variants, args.max_tokens, args.concurrency)
        elif not args.settings:
            variants = plan(folder.last_run().probes)
        weighting: Weighting = "tasks" if args.interleave else "questions"
        results, changed = await folder.report(questions, variants, weighting, judge)

    console = Console()
    show(results, changed, console)
    console.print(Text(f"\nSee report.md, plot.png and changed.jsonl in {args.output}"))
    failed = sum(row.failed for row in results.overall)
    if failed := failed + (results.judge.failed if results.judge else 0):
        raise TofuError(f"failed requests, counted as wrong: {failed}; run again to retry them")
