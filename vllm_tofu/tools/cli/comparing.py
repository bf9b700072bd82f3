"""Arguments of the commands that compare settings with stock on a running server."""

import argparse
from pathlib import Path

from vllm_tofu.errors import TofuError


def add_input_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "questions",
        type=Path,
        metavar="INPUT",
        help="a folder of images, videos and PDFs; questions as JSONL or CSV; "
        "or a batch file or a log of requests, which may be gzipped",
    )


def add_stock_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stock",
        metavar="PRESET",
        help="a served name whose preset is tau=off, for a server that lets no request set tau",
    )


def chosen_settings(args: argparse.Namespace) -> list[str]:
    if args.stock and not args.settings:
        raise TofuError("with --stock, name what to compare with it, such as -s preset=canary")
    return args.settings or ["tau=auto"]


def refuse_output_in_input(args: argparse.Namespace) -> None:
    if args.questions.is_dir() and args.output.resolve().is_relative_to(args.questions.resolve()):
        raise TofuError("--output is inside the folder of images, where its plot would become one")
