"""One conversation with a tool and a picture, as a chat and as a Responses request."""

from PIL import Image

from vllm_tofu.measure.client import data_url

RED = data_url(Image.new("RGB", (256, 256), "red"))
SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}},
    "required": ["paid"],
    "additionalProperties": False,
}
TOOL = {"name": "book", "description": "Books a receipt.", "parameters": SCHEMA, "strict": True}
CALL = {"name": "book", "arguments": '{"paid": true}'}


def chat_body(url=RED, text="And this one?", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Book the last one."},
        {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Booked."},
        {"role": "user", "content": parts},
    ]
    tools = [{"type": "function", "function": TOOL}]
    return {"messages": messages, "tools": tools, "tool_choice": "auto", **fields}


def responses_body(url=RED, **fields):
    parts = [
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "input_text", "text": "And this one?"},
    ]
    items = [
        {"role": "user", "content": "Book the last one."},
        {"type": "function_call", "call_id": "c1", **CALL},
        {"type": "function_call_output", "call_id": "c1", "output": "Booked."},
        {"role": "user", "content": parts},
    ]
    tools = [{"type": "function", **TOOL}]
    return {"instructions": "Be brief.", "input": items, "tools": tools, **fields}


def batch_line(name, body, url="/v1/chat/completions"):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}
