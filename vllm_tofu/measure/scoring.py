"""Rules that decide whether a reply gives the known answer."""

import re
from collections.abc import Callable
from decimal import Decimal

RELAXED_TOLERANCE = Decimal("0.05")
_NUMBER = re.compile(r"[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d*)?|\.\d+)")


def normalise(text: str) -> str:
    """The text without the differences that no rule counts: case, spacing, a final full stop."""
    return " ".join(text.casefold().split()).removesuffix(".").rstrip()


def exact(reply: str, answer: str) -> bool:
    return normalise(reply) == normalise(answer)


def relaxed(reply: str, answer: str) -> bool:
    """ChartQA's rule: a number within 5 %, else equal text. `%` is ignored."""
    texts = [normalise(text.replace("%", "")) for text in (reply, answer)]
    if not all(_NUMBER.fullmatch(text) for text in texts):
        return texts[0] == texts[1]
    got, wanted = (Decimal(text.replace(",", "")) for text in texts)
    return abs(got - wanted) <= RELAXED_TOLERANCE * abs(wanted)


def digits_of(text: str) -> str:
    return re.sub(r"\D", "", text)


def digits(reply: str, answer: str) -> bool:
    """The answer's digits occur in the reply's digits, so separators and currency do not count."""
    return digits_of(answer) in digits_of(reply)


def first_letter(text: str) -> str:
    return next(filter(str.isalpha, normalise(text).removeprefix("answer:")), "")


def letter(reply: str, answer: str) -> bool:
    """The first letter, after an optional `Answer:`."""
    return first_letter(reply) == first_letter(answer)


RULES: dict[str, Callable[[str, str], bool]] = {
    rule.__name__: rule for rule in (exact, relaxed, digits, letter)
}
