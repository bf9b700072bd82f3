"""`vllm-tofu calibrate`: a profile for one model, from its own answers about your images."""

import argparse
import json
import sys
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_model_argument, positive, start_engine

FEWEST_IMAGES, ENOUGH_IMAGES = 3, 80


def share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return value


def processor_options(text: str) -> dict[str, object]:
    if not (isinstance(options := json.loads(text), dict) and options):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object with a setting in it")
    return options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_argument(parser)
    add("questions", type=Path, help="a folder, a questions file, a batch file or a request log")
    add("-o", "--output", type=Path, default=Path("tofu-profile.json"), help="(%(default)s)")
    add(
        "--tolerance",
        type=share,
        default=0.03,
        help="the accepted chance that a sampled token differs from stock's (%(default)s)",
    )
    add("--min-keep", type=share, default=0.05, help="of each image's tokens (%(default)s)")
    add("--prompt", help="the question to ask about each image of a folder")
    add("--limit", type=positive, default=200, metavar="N", help="of each task (%(default)s)")
    add("--max-tokens", type=positive, default=16, metavar="N", help="of an answer (%(default)s)")
    add(
        "--also-at",
        type=processor_options,
        action="append",
        default=[],
        metavar="JSON",
        help="other mm_processor_kwargs at which to check the profile, and to use it if it holds",
    )
    add(
        "--work",
        type=Path,
        metavar="DIR",
        help="keeps what was computed, for resuming and other tolerances (.tofu-work beside -o)",
    )
    add("--force", action="store_true", help="replace the output file if there is one")


def run(args: argparse.Namespace) -> None:
    from vllm_tofu.measure.inputs import load_queries
    from vllm_tofu.measure.journal import write_whole
    from vllm_tofu.measure.questions import DEFAULT_PROMPT
    from vllm_tofu.measure.workers import progress_bar
    from vllm_tofu.tools.calibration import summary
    from vllm_tofu.tools.calibration.split import group_by_image

    if args.output.is_dir() or (args.output.exists() and not args.force):
        raise TofuError(f"{args.output} exists: choose another -o, or replace a file with --force")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    groups = group_by_image(load_queries(args.questions, args.prompt or DEFAULT_PROMPT, args.limit))
    if len(groups) < FEWEST_IMAGES:
        raise TofuError(f"it takes {FEWEST_IMAGES} or more questions that share no image")
    if len(groups) < ENOUGH_IMAGES:
        warning = (
            f"Only {len(groups)} images: it takes {ENOUGH_IMAGES} to tell whether a profile holds"
        )
        print(f"{warning}, and a profile from few saves little.", file=sys.stderr)

    work = args.work or args.output.with_name(".tofu-work")
    with start_engine(args) as engine, progress_bar() as bar:
        from vllm_tofu.tools.calibration.calibrate import Calibrator

        calibrator = Calibrator(engine, args.tolerance, args.min_keep, args.max_tokens, bar)
        profile = calibrator.run(groups, work, args.also_at)
        write_whole(args.output, profile.model_dump_json(indent=2) + "\n")
    print(f"{work} holds this run's work, and can be deleted.", file=sys.stderr)
    summary.show(profile, args.output)
