"""The `vllm-tofu` command. Each module here is one subcommand: `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from vllm_tofu.errors import TofuError

COMMANDS = {
    "check": "test a running server against its own stock path",
    "inspect": "draw which patches of an image are fused",
    "calibrate": "fit a profile for a model on your own images",
    "eval": "compare answers with and without fusion on a running server",
    "bench": "compare speed with and without fusion on a running server",
    "compairs": "rebuild the paper's ComPairs benchmark from Amazon Berkeley Objects",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="vllm-tofu", description="Visual token fusion for vLLM.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # Importing only the chosen command keeps --help instant.
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    if engine_flags := argv[split + 1 :]:
        if "engine_flags" not in args:
            parser.error("this command starts no engine, so it takes no flags after --")
        args.engine_flags = engine_flags
    try:
        args.run(args)
    except (TofuError, OSError) as error:
        sys.exit(f"vllm-tofu: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
