"""Rules that decide whether a reply gives the known answer."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

from vllm_tofu.measure.fields import json_fields
from vllm_tofu.measure.numerals import numbers_in, without_idle_zeros

RELAXED_TOLERANCE = Decimal("0.05")
_NUMBER = re.compile(r"[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d*)?|\.\d+)")
_DECIMAL_COMMA = re.compile(r"^([-+]?\d+),(\d{1,2})$")
_GAP_IN_A_NUMBER = re.compile(r"(?<=\d)[\s'’-](?=\d{3})")

# A letter on its own: no part of a word or of "e.g.", and not "a" or "I" before a word.
_LETTER = r"(?<![\w'’-])(?<!\w\.)(?![AaI] (?!(?:is|or|and|because)\b)\w)([^\W\d_])(?![\w'’]|[.-]\w)"
_NAMED_LETTER = re.compile(rf"(?i:\banswer\b(?: is| would be)?\W*(?:option\W*)?){_LETTER}")
_LEADING_LETTER = re.compile(rf"^\W*{_LETTER}(?:[.):\]*]|\s*$)")
_ALTERNATIVE = re.compile(rf"\W*(?:or|and|/|,)\W*{_LETTER}")


def normalise(text: str) -> str:
    """The text without what no rule counts: case, spacing, a final full stop, and the way in
    which Unicode spells an accent."""
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())
    return " ".join(folded.split()).removesuffix(".").rstrip()


def exact(reply: str, answer: str) -> bool:
    return normalise(reply) == normalise(answer)


def relaxed(reply: str, answer: str) -> bool:
    """ChartQA's rule: a number within 5 %, else equal text. `%` is ignored."""
    texts = [normalise(text.replace("%", "")) for text in (reply, answer)]
    texts = [_DECIMAL_COMMA.sub(r"\1.\2", text) for text in texts]
    if not all(_NUMBER.fullmatch(text) for text in texts):
        return texts[0] == texts[1]
    got, wanted = (Decimal(text.replace(",", "")) for text in texts)
    return abs(got - wanted) <= RELAXED_TOLERANCE * abs(wanted)


def digits(reply: str, answer: str) -> bool:
    """The answer's numbers stand in the reply, each whole, and one after the other."""
    found = _readings(reply)
    # A spreadsheet saves the answer 9.60 as 9.6.
    found += [list(map(without_idle_zeros, numbers)) for numbers in found]
    return any(
        numbers[start : start + len(wanted)] == wanted
        for wanted in _readings(answer)
        for numbers in found
        for start in range(len(numbers))
    )


def _readings(text: str) -> list[list[str]]:
    """`555 1234` may be one number or two."""
    return [numbers_in(text), numbers_in(_GAP_IN_A_NUMBER.sub("", text))]


def chosen_letter(text: str) -> str:
    """The option that a text picks, or nothing if it picks none or several."""
    text = unicodedata.normalize("NFC", text)
    if found := _NAMED_LETTER.search(text) or _LEADING_LETTER.search(text):
        return "" if _ALTERNATIVE.match(text, found.end(1)) else found[1].upper()
    capitals = set(filter(str.isupper, re.findall(_LETTER, text)))
    return capitals.pop() if len(capitals) == 1 else ""


def letter(reply: str, answer: str) -> bool:
    return chosen_letter(reply) == chosen_letter(answer)


def same_fields(reply: str, answer: str) -> bool:
    """The same JSON, in any order of keys. Case and spacing do not count."""
    got, wanted = json_fields(reply) or {}, json_fields(answer) or {}
    return got.keys() == wanted.keys() and all(exact(got[path], wanted[path]) for path in wanted)


RULES: dict[str, Callable[[str, str], bool]] = {
    "exact": exact,
    "relaxed": relaxed,
    "digits": digits,
    "letter": letter,
    "json": same_fields,
}
NEEDS: dict[str, Callable[[str], object]] = {
    "digits": numbers_in,
    "letter": chosen_letter,
    "json": json_fields,
}
"""What a rule must find in an answer. Without it, the wrong replies would be right."""
