"""The settings of a run: which ones the server applies, and which the client."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.journal import digest
from vllm_tofu.measure.setting import STOCK, Setting, format_setting, parse_setting

KEYS = (
    *("method", "preset", "tau", "keep", "budget", "scope", "seed"),
    *("skip", "positions", "size", "via"),
)
"""In the order in which a label has them. Stored replies are found by their label."""


@dataclass(frozen=True)
class Smaller:
    """The baseline that shrinks images, to one size or to the best one in a range."""

    low: int
    high: int
    via: str | None
    """The dotted path in `mm_processor_kwargs` that takes the size. None resizes the pixels."""
    match: str | None
    """The label of the setting whose prompt length is the target."""


@dataclass(frozen=True)
class Variant:
    label: str
    request: Setting
    smaller: Smaller | None = None

    def for_question(self, question_id: str) -> Self:
        """One seed would drop the same places from every picture of a size."""
        if self.request.get("method") != "random":
            return self
        seed = int(digest(self.request.get("seed", 0), question_id)[:12], 16)
        return replace(self, request=self.request | {"seed": seed})


def plan(texts: Iterable[str], stock: Setting) -> list[Variant]:
    """Stock, then each setting once, after any that it has to match."""
    variants = {STOCK: Variant(STOCK, stock)}
    for text in texts:
        variant = _variant(parse_setting(text), stock)
        if variant.smaller and (match := variant.smaller.match):
            variants.setdefault(match, _variant(parse_setting(match), stock))
        variants.setdefault(variant.label, variant)
    return list(variants.values())


def _label(setting: Setting) -> str:
    if unknown := sorted(setting.keys() - KEYS):
        raise TofuError(f"no setting {unknown[0]!r}; the keys are {', '.join(KEYS)}")
    return format_setting({key: setting[key] for key in KEYS if key in setting})


def _variant(setting: Setting, stock: Setting) -> Variant:
    label = _label(setting)
    if setting.get("method") != "smaller":
        if setting.keys() & {"size", "via"}:
            raise TofuError(f"{label}: size and via belong to method=smaller")
        return Variant(label, setting)
    rest = {key: value for key, value in setting.items() if key not in ("method", "size", "via")}
    via = str(setting["via"]) if "via" in setting else None
    size = str(setting.get("size", "" if via else "32..16384"))
    sizes = re.fullmatch(r"([1-9]\d{0,9})(?:\.\.([1-9]\d{0,9}))?", size)
    low, high = (int(sizes[1]), int(sizes[2] or sizes[1])) if sizes else (1, 0)
    if low > high or (low < high) != bool(rest):
        raise TofuError(
            f"{label}: give either size=N, or a setting to match, such as tau=auto "
            "(with via, also the range to search: size=LOW..HIGH)"
        )
    return Variant(label, stock, Smaller(low, high, via, _label(rest) or None))
