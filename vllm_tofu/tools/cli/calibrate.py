"""`vllm-tofu calibrate`: a profile for one model, from its own answers about your images."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_model_argument, positive, start_engine

if TYPE_CHECKING:
    from vllm_tofu.profiles.format import Measured

FEWEST_IMAGES = 3
ADVICE = {
    "holds": "The tolerance holds on the held-out questions.",
    "too few to tell": "There are too few held-out questions to tell whether the tolerance holds: "
    "give more images (at least 80), and check with `vllm-tofu eval`.",
}


def share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_argument(parser)
    add("questions", type=Path, help="a folder of images, or a JSONL file of questions")
    add("-o", "--output", type=Path, default=Path("tofu-profile.json"), help="(%(default)s)")
    add(
        "--tolerance",
        type=share,
        default=0.03,
        help="the accepted chance that a sampled token differs from stock's (%(default)s)",
    )
    add("--min-keep", type=share, default=0.2, help="of each image's tokens (%(default)s)")
    add("--prompt", help="the question to ask about each image of a folder")
    add("--limit", type=positive, default=200, metavar="N", help="of each task (%(default)s)")
    add("--max-tokens", type=positive, default=16, metavar="N", help="of an answer (%(default)s)")
    add("--force", action="store_true", help="replace the output file if there is one")


def run(args: argparse.Namespace) -> None:
    from vllm_tofu.measure.journal import write_whole
    from vllm_tofu.measure.questions import DEFAULT_PROMPT, load_questions, sample
    from vllm_tofu.measure.workers import progress_bar
    from vllm_tofu.tools.calibration.split import group_by_image

    if args.output.is_dir() or (args.output.exists() and not args.force):
        raise TofuError(f"{args.output} exists: choose another -o, or replace a file with --force")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    questions = load_questions(args.questions, args.prompt or DEFAULT_PROMPT)
    groups = group_by_image(sample(questions, args.limit))
    if len(groups) < FEWEST_IMAGES:
        raise TofuError(f"it takes {FEWEST_IMAGES} or more questions that share no image")

    with start_engine(args) as engine, progress_bar() as bar:
        from vllm_tofu.tools.calibration.calibrate import Calibrator

        calibrator = Calibrator(engine, args.tolerance, args.min_keep, args.max_tokens, bar)
        profile = calibrator.run(groups)
        write_whole(args.output, profile.model_dump_json(indent=2) + "\n")

    found = profile.calibration
    assert found
    print(f"τ = {profile.tau}, for a tolerance of {found.tolerance}")
    print(f"fitted:   {_describe(found.fitted)}\nheld out: {_describe(found.held_out)}")
    if found.verdict == "exceeded":
        raise TofuError(
            f"{args.output} exceeds the tolerance on the held-out questions: do not serve it, "
            "and give more images or a lower --tolerance"
        )
    print(f"{ADVICE[found.verdict]}\nServe it with --tofu-config.profile {args.output}")


def _describe(result: "Measured | None") -> str:
    if result is None:
        return "nothing"
    margin = "" if result.margin is None else f" ± {result.margin:.3f}"
    return (
        f"{result.kept:.0%} of the tokens kept, divergence {result.divergence:.3f}{margin}, "
        f"{result.same_answers} of {result.questions} answers the same"
    )
