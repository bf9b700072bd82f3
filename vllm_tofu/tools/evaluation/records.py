"""The work of a run, as it is stored for resuming."""

from vllm_tofu.measure.journal import Stored, digest
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.replies import ToolCall
from vllm_tofu.measure.setting import STOCK
from vllm_tofu.measure.workers import Attempt
from vllm_tofu.tools.evaluation.variants import Variant


class Answer(Attempt):
    id: str
    setting: str
    reply: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    rule: str = ""
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_encoded: int | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    size: int | None = None
    seconds: float = 0
    concurrency: int = 1

    @property
    def said(self) -> str:
        """The reply and its tool calls, as one text."""
        calls = [f"{call.name}({call.arguments})" for call in self.tool_calls]
        return "\n".join(filter(None, [self.reply, *calls]))

    @property
    def scored_text(self) -> str:
        """The reply, or the arguments of a tool call that came in its place."""
        return self.reply or (self.tool_calls[0].arguments if self.tool_calls else "")


class Measurement(Attempt):
    """A setting's divergence on one question, under its answer's key. Stock's is the noise."""

    divergence: float | None = None


class Run(Stored):
    """What the replies depend on, beside the questions."""

    model: str
    max_tokens: int
    probes: dict[str, tuple[str, int]]
    """For each setting, the rule that the server applied to a test picture, and that picture's
    token count: another profile or resolution changes them, so its replies are kept apart. A
    preset's count is that after fusion, since its name does not say what it does."""
    kv_bytes_per_token: int | None = None

    def key(self, query: Query, variant: Variant) -> str:
        match = variant.smaller and variant.smaller.match
        probes = [self.probes.get(label) for label in (STOCK, variant.label, match) if label]
        return digest(self.model, self.max_tokens, variant.label, probes, query.identity())
