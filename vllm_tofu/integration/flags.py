"""`--plugin tofu` and `--tofu-config`, which become `additional_config["tofu"]`."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from vllm_tofu.settings import merge

if TYPE_CHECKING:
    from vllm import EngineArgs

Parsed = tuple[argparse.Namespace, list[str]]
FROM_COMMAND_LINE: "WeakValueDictionary[int, EngineArgs]" = WeakValueDictionary()
"""By `id`. They cannot be hashed, and vLLM takes any attribute of theirs for an argument."""


def add_cli_args(
    original: Callable[..., argparse.ArgumentParser], parser: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    group = parser.add_argument_group("ToFu", "Fusion of similar visual tokens.")
    group.add_argument("--plugin", choices=["tofu"], help="Switch visual token fusion on.")
    group.add_argument(
        "--tofu-config",
        type=_json_object,
        # A config file, a JSON flag and dotted flags each arrive as one value.
        action="append",
        metavar="JSON",
        help="Its settings, such as '{\"tau\": 0.9}', or one by one: --tofu-config.tau 0.9",
    )
    # The parsed flags must carry the switch themselves: with several API servers, they go to
    # new processes that read them before any plugin is loaded.
    parser.parse_known_args = partial(_parse, parser.parse_known_args)  # type: ignore[method-assign,assignment]
    return original(parser)


def from_cli_args(
    original: Callable[..., "EngineArgs"], cls: type, args: argparse.Namespace
) -> "EngineArgs":
    engine_args = original(cls, _switch_on(args))  # A program may have built `args` itself.
    FROM_COMMAND_LINE[id(engine_args)] = engine_args
    return engine_args


def _parse(original: Callable[..., Parsed], *args: object, **kwargs: object) -> Parsed:
    parsed, unknown = original(*args, **kwargs)
    return _switch_on(parsed), unknown


def _switch_on(args: argparse.Namespace) -> argparse.Namespace:
    layers = getattr(args, "tofu_config", None) or []
    if getattr(args, "plugin", None) == "tofu":
        others = getattr(args, "additional_config", {})
        args.additional_config = others | {"tofu": merge([others.get("tofu", {}), *layers])}
    elif layers:
        raise SystemExit("tofu: --tofu-config needs --plugin tofu")
    return args


def _json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('must be a JSON object, such as {"tau": 0.9}')
    return value
