"""The known answer to a question, if it has one, and the rule that scores a reply by it."""

import json
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.scoring import NEEDS, RULES

JUDGE = "judge"
"""The `scoring` of an answer that only an LLM can compare with a reply."""


class Expected(BaseModel):
    model_config = ConfigDict(frozen=True)

    answer: str | tuple[str, ...] | None = None
    """One accepted answer, or several."""
    scoring: str = "exact"

    @model_validator(mode="before")
    @classmethod
    def _answers_as_text(cls, fields: Json) -> Json:
        answer, scoring = fields.get("answer"), str(fields.get("scoring") or "").strip().lower()
        is_choice = isinstance(answer, list | tuple) and scoring != "json"
        given = list(fields["answer"]) if is_choice else [answer]
        if not scoring:
            scoring = "json" if any(isinstance(each, dict | list) for each in given) else "exact"
        texts = [text for each in given if each is not None and (text := _text(each)).strip()]
        answer = texts[0] if len(texts) == 1 else tuple(texts) or None
        return fields | {"answer": answer, "scoring": scoring}

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.scoring not in (known := [*RULES, JUDGE]):
            raise ValueError(f"scoring is {self.scoring!r:.40}; use one of {', '.join(known)}")
        if self.scoring in NEEDS and not all(map(NEEDS[self.scoring], self.accepted)):
            raise ValueError(f"the answer has no {self.scoring} to score by")
        return self

    @property
    def accepted(self) -> tuple[str, ...]:
        return (self.answer,) if isinstance(self.answer, str) else self.answer or ()

    @property
    def reference(self) -> str | None:
        """For a person or a judge to read."""
        return " OR ".join(self.accepted) or None

    def is_right(self, reply: str) -> bool | None:
        """None where no rule applies: there is no answer, or only a judge can tell."""
        if self.answer is None or self.scoring == JUDGE:
            return None
        return any(RULES[self.scoring](reply, answer) for answer in self.accepted)


def _text(answer: object) -> str:
    if isinstance(answer, dict | list | bool):
        return json.dumps(answer, ensure_ascii=False)
    return str(answer)
