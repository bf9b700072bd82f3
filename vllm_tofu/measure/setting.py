"""Settings as they are typed on a command line, such as `tau=0.9,scope=request`."""

from contextlib import suppress

from vllm_tofu.errors import TofuError

Value = str | int | float
Setting = dict[str, Value]
STOCK = "tau=off"
PRESET = "preset"
"""The key whose value is a served name, which a request sends as its `model`."""


def parse_setting(text: str) -> Setting:
    """Splits `KEY=VALUE,...`. A lone value, such as `0.9` or `paper`, is a `tau`."""
    setting: Setting = {}
    for item in text.split(","):
        key, _, value = (part.strip() for part in item.rpartition("="))
        key = key or "tau"
        if not value or key in setting:
            raise TofuError(f"setting {text!r}: write KEY=VALUE,... with each key once")
        setting[key] = value if key == PRESET else _typed(value)
    return setting


def _typed(value: str) -> Value:
    if value[-1].isdigit():  # `float` would also take "nan", which JSON cannot carry.
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return value


def stock_setting(preset: str | None) -> Setting:
    """How to ask for stock: by a preset's name, where requests may not set `tau`."""
    return {PRESET: preset} if preset else parse_setting(STOCK)


def format_setting(setting: Setting) -> str:
    return ",".join(f"{key}={value}" for key, value in setting.items())


def as_xargs(setting: Setting) -> Setting:
    """The setting as a request's `vllm_xargs`."""
    return {f"tofu_{key}": value for key, value in setting.items() if key != PRESET}
