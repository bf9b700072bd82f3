"""`vllm-tofu eval`: what fusion does to a running server's answers."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_server_arguments, add_settings_argument, positive
from vllm_tofu.tools.cli.comparing import (
    add_input_argument,
    add_stock_argument,
    chosen_settings,
    refuse_output_in_input,
)

if TYPE_CHECKING:
    from vllm_tofu.measure.queries import Query
    from vllm_tofu.tools.evaluation.variants import Variant

QUESTION_TOKENS, LOGGED_TOKENS = 128, 1024


def chance(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_input_argument(parser)
    add_settings_argument(
        parser,
        "what to compare with stock, such as tau=0.9,scope=request, preset=canary, "
        "method=random,tau=auto "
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
    add_stock_argument(parser)
    add("--limit", type=positive, metavar="N", help="ask only N questions of each task")
    add(
        "--max-tokens",
        type=positive,
        metavar="N",
        help=f"of a reply ({QUESTION_TOKENS}; for logged requests, {LOGGED_TOKENS})",
    )
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--max-divergence",
        type=chance,
        metavar="X",
        help="exit with status 1 if a setting's divergence is above X",
    )
    either("--no-divergence", action="store_true", help="send only the requests for the replies")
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
    from vllm_tofu.measure.files import whole
    from vllm_tofu.measure.inputs import is_log, load_queries
    from vllm_tofu.measure.questions import DEFAULT_PROMPT
    from vllm_tofu.measure.sampling import sample
    from vllm_tofu.measure.setting import stock_setting
    from vllm_tofu.tools.evaluation.variants import plan
    from vllm_tofu.tools.interleave import load_interleave

    if args.judge_model and not args.judge:
        raise TofuError("--judge-model needs --judge URL")
    variants = plan(chosen_settings(args), stock_setting(args.stock))
    # Outside the event loop, which would hold Ctrl-C back until a long log had been read.
    queries: Sequence[Query]
    if args.interleave:
        queries = [whole(each) for each in sample(load_interleave(args.questions), args.limit)]
    else:
        refuse_output_in_input(args)
        queries = load_queries(args.questions, args.prompt or DEFAULT_PROMPT, args.limit)
    logged = not args.interleave and is_log(args.questions)
    args.max_tokens = args.max_tokens or (LOGGED_TOKENS if logged else QUESTION_TOKENS)
    asyncio.run(_evaluate(args, queries, variants))


async def _evaluate(
    args: argparse.Namespace, queries: "Sequence[Query]", variants: "list[Variant]"
) -> None:
    from rich.console import Console
    from rich.text import Text

    from vllm_tofu.measure.client import connect
    from vllm_tofu.tools.evaluation.folder import open_folder
    from vllm_tofu.tools.evaluation.report import show
    from vllm_tofu.tools.evaluation.results import Averaging
    from vllm_tofu.tools.evaluation.variants import plan
    from vllm_tofu.tools.evaluation.verdict import gate_failures

    async with AsyncExitStack() as stack:
        client = judge = None
        if not args.report_only:
            client = await stack.enter_async_context(connect(args.url, args.model))
        if args.judge:
            judging = connect(args.judge, args.judge_model, "JUDGE_API_KEY")
            judge = await stack.enter_async_context(judging)
        folder = stack.enter_context(open_folder(args.output))
        if client:
            await folder.ask(
                client, queries, variants, args.max_tokens, args.concurrency, not args.no_divergence
            )
        elif not args.settings:
            variants = plan(folder.last_run().probes, variants[0].request)
        weighting: Averaging = "tasks" if args.interleave else "questions"
        results, changed = await folder.report(
            queries, variants, weighting, judge, args.max_divergence
        )

    console = Console()
    show(results, changed, console)
    console.print(Text(f"\nSee report.html, report.md and changed.jsonl in {args.output}"))
    failed = sum(row.failed for row in results.overall)
    if failed := failed + (results.judge.failed if results.judge else 0):
        raise TofuError(f"failed requests, counted as wrong: {failed}; run again to retry them")
    if failures := gate_failures(results):
        raise TofuError("; ".join(failures))
