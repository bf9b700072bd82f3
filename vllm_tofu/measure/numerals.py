"""The numbers in a text, whichever way their digits are grouped."""

import re
import unicodedata

_RUN = re.compile(r"(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")


def numbers_in(text: str) -> list[str]:
    """Each as digits and at most one point: `1,200.50` and `1.200,50` both give `1200.50`."""
    return [number for run in _RUN.findall(text) for number in _read(run)]


def _read(run: str) -> list[str]:
    run = re.sub(r"\d", lambda digit: str(unicodedata.digit(digit[0])), run)
    if grouped := _GROUPED.fullmatch(run):
        whole, separator, fraction = grouped.groups()
        return [whole.replace(separator, "") + (f".{fraction}" if fraction else "")]
    parts = [part or "0" for part in re.split(r"[.,]", run)]
    # More than two parts are a date, a version or a list.
    return [".".join(parts)] if len(parts) <= 2 else parts
