"""A greedy answer, as plain data."""

from dataclasses import dataclass, replace

QUESTION = "What?"
STEPS, TOP = 4, 5


@dataclass
class Answer:
    prompt_length: int
    tokens: list[int]
    logprobs: list[float]
    """The `TOP` largest of each step."""
    cached_tokens: int = 0
    tofu: dict | None = None

    @classmethod
    def of(cls, output):
        (completion,) = output.outputs
        steps = [sorted(entry.logprob for entry in step.values()) for step in completion.logprobs]
        return cls(
            len(output.prompt_token_ids),
            list(completion.token_ids),
            [value for step in steps for value in step[-TOP:]],
            output.num_cached_tokens,
            getattr(output, "tofu", None),
        )

    def shared_with(self, other):
        """Up to the step at which the two part."""
        steps = next((n for n in range(STEPS) if self.tokens[n] != other.tokens[n]), STEPS) + 1
        return replace(self, logprobs=self.logprobs[: steps * TOP])

    def distance(self, other):
        """The largest difference in a log-probability."""
        return max(abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True))
