"""Arguments that several commands share."""

import argparse
import os
import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_tofu.integration.offline import Offline

DEFAULT_URL = "http://127.0.0.1:8000"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default=DEFAULT_URL, help="the server (%(default)s); its key is $VLLM_API_KEY"
    )
    parser.add_argument("--model", help="the served name (the first that the server lists)")


def add_settings_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "-s", "--settings", nargs="+", action="extend", metavar="SETTING", help=meaning
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name or folder, as for `vllm serve`")
    parser.epilog = "Flags after -- go to vLLM: pass those of your server that affect images."
    parser.set_defaults(engine_flags=[])


def start_engine(args: argparse.Namespace) -> AbstractContextManager["Offline"]:
    # vLLM reads these on import. A core in this process starts sooner, and can be sent hooks.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    print(f"Loading {args.model} ...", file=sys.stderr)
    from vllm_tofu.integration.offline import start

    return start(args.model, args.engine_flags)
