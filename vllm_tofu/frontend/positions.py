"""Decides whether survivors keep their positions, and keeps every position within the model's."""

from dataclasses import dataclass
from typing import Literal

from vllm_tofu.errors import Refusal

ANSWER_SHARE = 1 / 8
"""Of the model's positions, what gaps must leave for an answer of unstated length."""


@dataclass(frozen=True)
class AnswerLength:
    """As the request states it, in tokens."""

    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Positions:
    gaps: Literal["always", "optional", "never"]
    """Always under a model's own M-RoPE, and never where vLLM cannot be told of them."""
    count: int
    """How many the model has."""
    max_length: int
    """vLLM's `max_model_len`."""
    drafts: int = 0
    """How far speculative tokens run ahead of the answer."""
    slots_follow_positions: bool = False
    """A drafter takes its KV slots from them, so none may lie beyond its token's index."""

    def keeps(self, wanted: bool, unfused: int, length: int, answer: AnswerLength) -> bool:
        """For a fused prompt of `length` tokens, which took `unfused` positions before."""
        if self.gaps != "optional":
            return self.gaps == "always"
        needed = max(answer.least, ANSWER_SHARE * self.count)
        # A limit that would not fit without the gaps either is how clients say "no limit".
        if answer.most is not None and length + answer.most <= min(self.max_length, self.count):
            needed = answer.most
        return wanted and unfused + needed + self.drafts <= self.count

    def check(self, unfused: int, shortest: int, answer: AnswerLength) -> None:
        """Before encoding: refuse a prompt that cannot fit, however few tokens stay."""
        if shortest + max(answer.least, 1) > self.max_length:
            raise Refusal(
                f"the prompt has at least {shortest} tokens under this rule, which leaves its "
                f"answer no room in the maximum model length of {self.max_length}"
            )
        if self.gaps == "always":
            self._room(unfused, answer.least)

    def answer_room(self, taken: int, length: int, least: int) -> int | None:
        """The longest answer after `length` tokens that take `taken` positions.

        `None` where vLLM's own limit suffices.
        """
        if taken > length and self.slots_follow_positions:
            raise Refusal(
                f"the prompt keeps {length} tokens for its {taken} positions, too few for this "
                "server's speculative decoding: keep more of them"
            )
        return self._room(taken, least) if taken - length > self.count - self.max_length else None

    def _room(self, taken: int, least: int) -> int:
        room = self.count - self.drafts - taken
        if room < max(least, 1):
            raise Refusal(
                f"the prompt takes {taken} of the model's {self.count} positions, which leaves "
                "too few for its answer: send fewer or smaller images, or less text"
            )
        return room
