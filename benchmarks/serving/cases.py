"""One request for each route and kind of input. A case gives a new route and body on each call."""

import json
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from benchmarks.serving.common import QUESTION, squares
from vllm_tofu.measure.client import data_url, user_message

CHAT = "v1/chat/completions"
Case = Callable[[int], tuple[str, dict]]


def chat(parts: list, **fields) -> tuple[str, dict]:
    messages = [user_message([*parts, QUESTION], unique=True)]
    return CHAT, {"messages": messages, "max_tokens": 1, **fields}


def responses(images: list[Path]) -> tuple[str, dict]:
    content = [
        *(
            {"type": "input_image", "image_url": data_url(i, True), "detail": "auto"}
            for i in images
        ),
        {"type": "input_text", "text": QUESTION},
    ]
    return "v1/responses", {"input": [{"role": "user", "content": content}], "max_output_tokens": 1}


def base64_of(image: Path) -> str:
    return data_url(image, unique=True).partition(",")[2]


def anthropic(images: list[Path]) -> tuple[str, dict]:
    source = {"type": "base64", "media_type": "image/jpeg"}
    content = [
        *({"type": "image", "source": source | {"data": base64_of(image)}} for image in images),
        {"type": "text", "text": QUESTION},
    ]
    return "v1/messages", {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


def batch(images: list[Path]) -> tuple[str, dict]:
    conversations = [[user_message([image, QUESTION], unique=True)] for image in images]
    return f"{CHAT}/batch", {"messages": conversations, "max_tokens": 1}


def video(frames: list[Path]) -> tuple[str, dict]:
    url = "data:video/jpeg;base64," + ",".join(map(base64_of, frames))
    route, body = chat([])
    body["messages"][0]["content"].insert(0, {"type": "video_url", "video_url": {"url": url}})
    return route, body


def repeated(images: list[Path], opening: str) -> tuple[str, dict]:
    return CHAT, {"messages": [user_message([opening, *images, QUESTION])], "max_tokens": 1}


def log(images: list[Path], lines: int) -> Path:
    """A file of so many chat requests, beside the images."""
    path = images[0].with_name(f"log-{lines}.jsonl")
    bodies = [json.dumps(chat([image], max_tokens=8)[1]) + "\n" for image in images]
    with path.open("w") as file:
        file.writelines(islice(cycle(bodies), lines))
    return path


def cases(folder: Path) -> dict[str, Case]:
    small, six = squares(folder, 1, 224), squares(folder, 6, 1024)
    frames, large = squares(folder, 16, 448), squares(folder, 60, 2048)
    return {
        "one small image": lambda _: chat(small),
        "chat": lambda _: chat(six),
        "chat, streamed": lambda _: chat(six, stream=True),
        "Responses": lambda _: responses(six),
        "Anthropic messages": lambda _: anthropic(six),
        "batch route": lambda _: batch(six),
        'scope="request"': lambda _: chat(six, vllm_xargs={"tofu_scope": "request"}),
        "video, 16 frames": lambda _: video(frames),
        "same images, new opening": lambda number: repeated(six, f"{number}."),
        "same request again": lambda _: repeated(six, "Again."),
        "six large images": lambda _: chat(large[:6]),
        "sixty large images": lambda _: chat(large),
    }
