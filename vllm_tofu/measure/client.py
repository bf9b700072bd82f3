"""The `openai` client on a vLLM server, with one-line errors."""

import base64
import io
import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import openai
from PIL import Image, ImageFile
from pydantic import HttpUrl

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.replies import Reply, from_chat, from_responses
from vllm_tofu.measure.responses import is_responses

CHAT, RESPONSES = "v1/chat/completions", "v1/responses"
VIDEO_TYPES = {
    ".avi": "video/x-msvideo",
    ".m4v": "video/mp4",
    ".mkv": "video/x-matroska",
    ".mov": "video/quicktime",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
}
RETRIES = 4
"""After 429, 5xx or a dropped connection, with pauses that double from half a second."""
Part = str | Path | Image.Image


class RequestFailed(TofuError):
    """No usable reply. `status` is the HTTP status, or None if no response came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        raise TofuError(f"{path}: not a readable image: {error}") from None


def data_url(image: Path | Image.Image, unique: bool = False) -> str:
    """A file's own bytes, or a picture in memory as PNG.

    vLLM's processor and encoder caches ignore `cache_salt` and go by a hash of these bytes.
    `unique` misses them by adding random bytes after the picture's end, which decoders skip.
    """
    if isinstance(image, Path):
        with open_image(image) as opened:
            kind, data = opened.get_format_mimetype(), image.read_bytes()
    else:
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        kind, data = "image/png", buffer.getvalue()
    if unique:
        data += os.urandom(16)
    return inline(kind or "image/png", data)


def inline(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def user_message(parts: Iterable[Part], unique: bool = False) -> Json:
    return {"role": "user", "content": [_content_part(part, unique) for part in parts]}


def _content_part(part: Part, unique: bool) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Path) and (kind := VIDEO_TYPES.get(part.suffix.lower())):
        return {"type": "video_url", "video_url": {"url": inline(kind, part.read_bytes())}}
    return {"type": "image_url", "image_url": {"url": data_url(part, unique)}}


@dataclass
class Client:
    api: openai.AsyncOpenAI
    root: str
    """Where the routes outside `/v1` are, such as `/metrics`."""
    model: str

    async def get(self, path: str) -> str:
        with self._failing():
            return await self.api.get(f"{self.root}/{path}", cast_to=str)

    async def post(self, path: str, body: bytes) -> str:
        with self._failing():
            return await self.api.post(f"{self.root}/{path}", cast_to=str, content=body)

    async def stream(self, path: str, body: bytes) -> AsyncGenerator[Json, None]:
        """The events of one try: a retry would pass for a slow answer."""
        with self._failing():
            events = await self.api.post(
                f"{self.root}/{path}",
                cast_to=object,
                content=body,
                options={"max_retries": 0},
                stream=True,
                stream_cls=openai.AsyncStream[Json],
            )
            async with events:
                try:
                    async for event in events:
                        yield event
                except json.JSONDecodeError:
                    raise RequestFailed("the stream holds an event that is not JSON") from None

    async def post_json(self, path: str, body: Json) -> Json:
        response = await self.post(path, json.dumps(body).encode())
        with expecting("JSON"):
            return json.loads(response)

    async def answer(self, body: Json) -> Reply:
        """Sends a chat or Responses body as it is."""
        responses, chat = self.api.responses, self.api.chat.completions
        with self._failing(), expecting("an answer"):
            if is_responses(body):
                made = await responses.with_raw_response.create(extra_body=body)
                return from_responses(json.loads(made.text), made.elapsed.total_seconds())
            said = await chat.with_raw_response.create(model="", messages=[], extra_body=body)
            return from_chat(json.loads(said.text), said.elapsed.total_seconds())

    async def count_tokens(self, chat: Json) -> int:
        """The length of the prompt before fusion."""
        response = await self.post_json("tokenize", chat | {"model": self.model})
        with expecting("a token count"):
            return int(response["count"])

    async def detokenize(self, tokens: list[int]) -> str:
        response = await self.post_json("detokenize", {"model": self.model, "tokens": tokens})
        with expecting("a text"):
            return str(response["prompt"])

    async def first_model(self) -> str:
        response = await self.get("v1/models")
        with expecting("a list of models"):
            return str(json.loads(response)["data"][0]["id"])

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            status = error.status_code
            raise RequestFailed(f"HTTP {status}: {_message_of(error)}", status) from None
        except openai.APIConnectionError as error:
            host = urlsplit(self.root).netloc.rpartition("@")[2]
            cause = str(error.__cause__ or "") or error.message
            raise RequestFailed(f"no answer from {host}: {cause}") from None
        except openai.APIError as error:
            raise RequestFailed(f"in mid-stream: {_message_of(error)}") from None


def _message_of(error: openai.APIError) -> str:
    """Short, and without the base64 that a refusal may quote."""
    said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
    return " ".join(re.sub(r"[A-Za-z0-9+/=]{64,}", "…", str(said)).split())[:500]


@contextmanager
def expecting(what: str) -> Iterator[None]:
    """Around the reading of a response."""
    try:
        yield
    except TofuError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RequestFailed(f"the response is not {what}", 200) from None


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, key_variable: str = "VLLM_API_KEY"
) -> AsyncIterator[Client]:
    """Opens a client for `model`, or for the first one that the server lists.

    The API key comes from the environment, where `ps` and shell histories do not show it.
    """
    try:
        root = str(HttpUrl(url)).rstrip("/").removesuffix("/v1")
    except ValueError:
        raise TofuError(f"{url!r} is not a URL such as http://127.0.0.1:8000") from None
    # Callers bound their own concurrency. The class is that of the HTTP library that openai uses.
    limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None)
    async with openai.AsyncOpenAI(
        base_url=f"{root}/v1",
        api_key=os.environ.get(key_variable) or "none",
        max_retries=RETRIES,
        http_client=openai.DefaultAsyncHttpxClient(limits=limits),
    ) as api:
        client = Client(api, root, model or "")
        if model is None:
            try:
                client.model = await client.first_model()
            except RequestFailed as error:
                hint = f"; set {key_variable}" if error.status == 401 else ""
                raise TofuError(f"cannot list the server's models: {error}{hint}") from None
        yield client
