"""Asks an LLM about untrusted text, and accepts only JSON of a given shape."""

import json
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from vllm_tofu.measure.client import Client, RequestFailed

Shape = TypeVar("Shape", bound=BaseModel)


def quoted(data: dict[str, str]) -> str:
    """JSON in which no value can close its string or spell a chat template's control token."""
    return json.dumps(data, ensure_ascii=False).replace("<", "\\u003c").replace("[", "\\u005b")


async def ask_json(
    client: Client, instructions: str, data: dict[str, str], shape: type[Shape], max_tokens: int
) -> Shape:
    schema = {"name": shape.__name__, "strict": True, "schema": shape.model_json_schema()}
    messages = [
        {"role": "system", "content": instructions},
        {"role": "user", "content": quoted(data)},
    ]
    reply = await client.answer(
        {
            "model": client.model,
            "messages": messages,
            "temperature": 0,
            "response_format": {"type": "json_schema", "json_schema": schema},
            "max_tokens": max_tokens,
        }
    )
    try:
        return shape.model_validate_json(reply.text)
    except ValidationError:
        raise RequestFailed(f"not the JSON asked for: {reply.text[:200]!r}", 200) from None
