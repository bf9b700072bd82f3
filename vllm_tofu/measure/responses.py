"""A Responses request as the chat request that has the same prompt."""

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.attachments import Attachment
from vllm_tofu.measure.jsonl import Json

_SAME_IN_BOTH = (
    *("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs", "vllm_xargs"),
    *("structured_outputs", "parallel_tool_calls", "stop", "stop_token_ids", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def is_responses(body: Json) -> bool:
    return "input" in body and "messages" not in body


def as_chat(body: Json) -> Json:
    if not is_responses(body):
        return body
    try:
        chat = {key: body[key] for key in _SAME_IN_BOTH if key in body}
        return chat | {"messages": _messages(body)} | _tools(body) | _options(body)
    except (LookupError, TypeError, AttributeError) as error:
        raise TofuError(f"not a valid Responses request: {error!r:.80}") from None


def _messages(body: Json) -> list[Json]:
    messages: list[Json] = []
    if instructions := body.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    for item in body["input"]:
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item["role"], "content": _content(item["content"])})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            content = _content(item["output"])
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        elif kind != "reasoning":
            raise TofuError(f"a Responses item of type {kind!r:.40} has no form in a chat")
    return messages


def _content(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Json) -> Json:
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": {"url": Attachment(part).url}}
    if part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    return part


def _nested(flat: Json) -> Json:
    """Chat puts under the name of a type what Responses puts beside it."""
    return {"type": flat["type"], flat["type"]: {k: v for k, v in flat.items() if k != "type"}}


def _tools(body: Json) -> Json:
    tools = [_nested(tool) for tool in body.get("tools") or () if tool["type"] == "function"]
    choice = body.get("tool_choice") or "auto"
    choice = choice if isinstance(choice, str) else _nested(choice)
    return {"tools": tools, "tool_choice": choice} if tools else {}


def _options(body: Json) -> Json:
    shape = (body.get("text") or {}).get("format")
    options = {
        "response_format": _nested(shape) if shape and shape["type"] == "json_schema" else shape,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "max_tokens": body.get("max_output_tokens"),
    }
    return {key: value for key, value in options.items() if value}
