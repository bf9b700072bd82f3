"""The numbers in a text, whichever way their digits are grouped."""

import re
import unicodedata

_RUN = re.compile(r"(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*")
_SIGNED = re.compile(rf"((?<![\w.])[-−][$€£¥]?)?({_RUN.pattern})")
_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_WORD = re.compile(rf"\b(?ai:{'|'.join(_WORDS)})\b")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")


def numbers_in(text: str) -> list[str]:
    """Each as digits and at most one point: `1,200.50` and `1.200,50` both give `1200.50`."""
    return [number for run in _RUN.findall(text) for number in _read(run)]


def without_idle_zeros(number: str) -> str:
    whole, _, fraction = number.partition(".")
    return f"{whole.lstrip('0') or '0'}.{fraction.rstrip('0')}".removesuffix(".")


def values_in(text: str) -> list[str]:
    """With their signs and without idle zeros, so that equal values compare equal. Small numbers
    in English words count too, except "one", which is as often a pronoun."""
    text = _WORD.sub(lambda word: str(_WORDS.index(word[0].casefold()) + 2), text)
    return [
        ("-" if sign else "") + without_idle_zeros(number)
        for sign, run in _SIGNED.findall(text)
        for number in _read(run)
    ]


def _read(run: str) -> list[str]:
    run = re.sub(r"\d", lambda digit: str(unicodedata.digit(digit[0])), run)
    if grouped := _GROUPED.fullmatch(run):
        whole, separator, fraction = grouped.groups()
        return [whole.replace(separator, "") + (f".{fraction}" if fraction else "")]
    parts = [part or "0" for part in re.split(r"[.,]", run)]
    # More than two parts are a date, a version or a list.
    return [".".join(parts)] if len(parts) <= 2 else parts
