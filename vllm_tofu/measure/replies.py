"""What a chat or Responses request came back with."""

from dataclasses import dataclass

from pydantic import BaseModel

from vllm_tofu.measure.jsonl import Json


class ImageSavings(BaseModel):
    cached: bool = False


class Savings(BaseModel):
    """A response's `tofu` object."""

    rule: str = ""
    positions: str | None = None
    tokens_in: int
    tokens_out: int
    tokens_encoded: int | None = None
    encode_ms: float = 0
    fuse_ms: float = 0
    images: list[ImageSavings] = []


class ToolCall(BaseModel):
    name: str
    arguments: str


@dataclass(frozen=True)
class Reply:
    text: str
    tool_calls: list[ToolCall]
    cut_off: bool
    prompt_tokens: int
    completion_tokens: int
    tofu: Savings | None
    seconds: float
    """Of the try that succeeded, without earlier ones or the pauses between them."""


def savings_of(response: Json) -> Savings | None:
    return Savings.model_validate(response["tofu"]) if response.get("tofu") else None


def from_chat(response: Json, seconds: float) -> Reply:
    choice, usage = response["choices"][0], response.get("usage") or {}
    calls = choice["message"].get("tool_calls") or ()
    return Reply(
        text=choice["message"].get("content") or "",
        tool_calls=[ToolCall.model_validate(call["function"]) for call in calls],
        cut_off=choice.get("finish_reason") == "length",
        prompt_tokens=usage.get("prompt_tokens", 0),
        completion_tokens=usage.get("completion_tokens", 0),
        tofu=savings_of(response),
        seconds=seconds,
    )


def from_responses(response: Json, seconds: float) -> Reply:
    items, usage = response["output"], response["usage"]
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    return Reply(
        text="".join(part.get("text", "") for part in parts),
        tool_calls=[ToolCall.model_validate(i) for i in items if i["type"] == "function_call"],
        cut_off=response.get("status") == "incomplete",
        prompt_tokens=usage["input_tokens"],
        completion_tokens=usage["output_tokens"],
        tofu=savings_of(response),
        seconds=seconds,
    )
