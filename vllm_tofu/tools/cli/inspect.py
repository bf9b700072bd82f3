"""`vllm-tofu inspect`: a picture of what is fused."""

import argparse
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_model_argument, add_settings_argument, start_engine

MAX_PANELS = 96


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_argument(parser)
    add("images", type=Path, nargs="+", help="image files, which are sent as one request")
    add_settings_argument(
        parser, "one column each, such as tau=0.9,scope=request (tau=auto tau=paper keep=0.4)"
    )
    add("-o", "--output", type=Path, default=Path("tofu-inspect.png"), help="(%(default)s)")


def run(args: argparse.Namespace) -> None:
    from vllm_tofu.measure.client import user_message
    from vllm_tofu.measure.setting import parse_setting
    from vllm_tofu.measure.workers import progress_bar
    from vllm_tofu.settings import Config
    from vllm_tofu.tools.inspection import check_output, draw, inspect, summary

    texts = args.settings or ["tau=auto", "tau=paper", "keep=0.4"]
    settings = {text: parse_setting(text) for text in texts}
    if len(settings) * len(args.images) > MAX_PANELS:
        raise TofuError(f"a picture has room for {MAX_PANELS} panels: images × settings is more")
    for setting in settings.values():
        Config.parse(setting)
    check_output(args.output, args.images)
    message = user_message(args.images)

    with start_engine(args) as engine, progress_bar() as bar:
        prompt = engine.render([message])
        tracked = bar.track(settings.items(), description="Fusing")
        images = inspect(engine, prompt, [path.name for path in args.images], tracked)
    for image in images:
        for text, result in image.results.items():
            print(f"{image.name}, {text}: {summary(result)}")
    if not all(image.tiles for image in images):
        raise TofuError("no picture: which pixels this model's tokens stand for is not known")
    draw(images, args.output)
    print(f"See {args.output}")
