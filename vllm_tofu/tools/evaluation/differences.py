"""Where two replies differ, and whether a fact is among the differences."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from vllm_tofu.measure.fields import json_fields
from vllm_tofu.measure.numerals import values_in
from vllm_tofu.measure.replies import ToolCall
from vllm_tofu.tools.evaluation.records import Answer

FactKind = Literal["tool call", "JSON field", "number"]
CONTEXT_CHARS = 30
EXCERPT_CHARS = 100
# A number, a word, or one character of a script that has no spaces.
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d\u2e80-\ud7ff]+|\s+|.", re.DOTALL)


class ChangedFacts(NamedTuple):
    kind: FactKind
    details: list[str]


class Span(NamedTuple):
    text: str
    differs: bool


def changed_facts(stock: Answer, other: Answer) -> ChangedFacts | None:
    if details := _changed_fields(_arguments(stock.tool_calls), _arguments(other.tool_calls)):
        return ChangedFacts("tool call", details)
    before, after = json_fields(stock.reply), json_fields(other.reply)
    if before is None and after is None:
        details = _changed_numbers(values_in(stock.reply), values_in(other.reply))
        return ChangedFacts("number", details) if details else None
    if before is None or after is None:
        return ChangedFacts("JSON field", ["only one of the replies is valid JSON"])
    details = _changed_fields(before, after)
    return ChangedFacts("JSON field", details) if details else None


def _arguments(calls: Sequence[ToolCall]) -> dict[str, str]:
    found = {}
    for number, call in enumerate(calls, 1):
        name = call.name if number == 1 else f"{call.name} (call {number})"
        for path, value in (json_fields(call.arguments) or {"": call.arguments}).items():
            found[f"{name}.{path}" if path else name] = value
    return found


def _changed_fields(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [
        f"{path}: {before.get(path, 'absent')} → {after.get(path, 'absent')}"
        for path in before | after
        if before.get(path) != after.get(path)
    ]


def _changed_numbers(before: list[str], after: list[str]) -> list[str]:
    return [
        f"{', '.join(before[i:j]) or 'absent'} → {', '.join(after[k:m]) or 'absent'}"
        for tag, i, j, k, m in SequenceMatcher(None, before, after).get_opcodes()
        if tag != "equal"
    ]


def marked(first: str, second: str) -> tuple[list[Span], list[Span]]:
    """Each text in spans, with those marked that the other lacks."""
    words = _WORD.findall(first), _WORD.findall(second)
    steps = SequenceMatcher(str.isspace, *words, autojunk=False).get_opcodes()
    return (
        [Span("".join(words[0][i:j]), tag != "equal") for tag, i, j, _, _ in steps],
        [Span("".join(words[1][k:m]), tag != "equal") for tag, _, _, k, m in steps],
    )


def excerpts(first: str, second: str) -> tuple[str, str]:
    """Each text from just before their first difference."""
    same = next(
        (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )
    start = max(0, same - CONTEXT_CHARS)
    end = start + EXCERPT_CHARS

    def excerpt(text: str) -> str:
        return ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")

    return excerpt(first), excerpt(second)
