"""`vllm-tofu check`: whether a running server's plugin gives stock's results."""

import argparse
import asyncio
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_server_arguments

PICTURES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("tofu-check.md"), help="the summary (%(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    asyncio.run(_check(args))


async def _check(args: argparse.Namespace) -> None:
    from rich.console import Console

    from vllm_tofu.measure.client import connect
    from vllm_tofu.measure.journal import write_whole
    from vllm_tofu.tools.check import summary
    from vllm_tofu.tools.check.asking import Asker, CannotCheck
    from vllm_tofu.tools.check.checks import Checks, Finding
    from vllm_tofu.tools.check.pictures import labelled_scene

    if args.output.is_dir():
        raise TofuError(f"{args.output} is a folder: -o names the summary's file")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    console, findings = Console(markup=False, highlight=False, soft_wrap=True), []
    async with connect(args.url, args.model) as client:
        versions = await summary.versions_of(client)
        checks = Checks(Asker(client), list(map(labelled_scene, range(PICTURES))))
        with console.status("Checking"):
            try:
                async for finding in checks.run():
                    findings.append(finding)
                    console.print(str(finding))
            except CannotCheck:
                raise
            except TofuError as error:
                findings.append(Finding("FAILED", "the server answers", str(error)))
                console.print(str(findings[-1]))
    write_whole(args.output, summary.markdown(findings, versions))
    if failed := sum(finding.outcome == "FAILED" for finding in findings):
        raise TofuError(f"{failed} failed; {args.output} can go into a bug report")
    console.print(f"Nothing failed. The summary is in {args.output}")
