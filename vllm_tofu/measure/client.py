"""A small async client for an OpenAI-compatible chat server."""

import base64
import io
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from PIL import Image, ImageFile

from vllm_tofu.errors import TofuError

Part = str | Path | Image.Image


class RequestFailed(TofuError):
    """No usable reply. `status` is the HTTP status, or None if no response came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Reply:
    text: str
    seconds: float
    prompt_tokens: int
    completion_tokens: int
    tofu: dict[str, Any] | None
    """The response's `tofu` object, if the plugin added one."""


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
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def user_message(parts: Iterable[Part], unique: bool = False) -> dict[str, Any]:
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part, unique)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


@dataclass
class Client:
    http: httpx.AsyncClient
    """Its base URL is the server's root, so `v1/...` and `metrics` both resolve."""
    model: str

    async def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = await self.http.request(method, path, **options)
        except httpx.HTTPError as error:
            address = self.http.base_url.copy_with(userinfo=b"")
            raise RequestFailed(f"{address}: {str(error) or type(error).__name__}") from None
        if not response.is_success:
            status = response.status_code
            raise RequestFailed(f"HTTP {status}: {error_message(response)}", status)
        return response

    async def chat(self, messages: list[dict[str, Any]], **body: Any) -> Reply:
        """One greedy completion. `body` adds to, or replaces, the request's fields."""
        body = {"model": self.model, "messages": messages, "temperature": 0, **body}
        start = time.perf_counter()
        response = await self.request("POST", "v1/chat/completions", json=body)
        seconds = time.perf_counter() - start
        with _expecting("a chat completion", response):
            result = response.json()
            usage = result.get("usage") or {}
            return Reply(
                text=result["choices"][0]["message"]["content"] or "",
                seconds=seconds,
                prompt_tokens=usage.get("prompt_tokens", 0),
                completion_tokens=usage.get("completion_tokens", 0),
                tofu=result.get("tofu"),
            )

    async def count_tokens(self, messages: list[dict[str, Any]], **body: Any) -> int:
        """The length of the prompt before fusion."""
        body = {"model": self.model, "messages": messages, **body}
        response = await self.request("POST", "tokenize", json=body)
        with _expecting("a token count", response):
            return int(response.json()["count"])

    async def models(self) -> list[str]:
        response = await self.request("GET", "v1/models")
        with _expecting("a list of models", response):
            first, *rest = (model["id"] for model in response.json()["data"])
        return [first, *rest]


def error_message(response: httpx.Response) -> str:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = response.text
    return " ".join(message[:500].split())


@contextmanager
def _expecting(what: str, response: httpx.Response) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RequestFailed(f"the response is not {what}", response.status_code) from None


@asynccontextmanager
async def connect(
    url: str,
    model: str | None = None,
    key_variable: str = "VLLM_API_KEY",
    timeout: float = 600,
) -> AsyncIterator[Client]:
    """Opens a client for `model`, or for the first one that the server lists.

    The API key comes from the environment, where `ps` and shell histories do not show it.
    """
    key = os.environ.get(key_variable)
    try:
        root = httpx.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise TofuError(f"{url!r} is not a URL: {error}") from None
    if root.scheme not in ("http", "https"):
        raise TofuError(f"the URL {url!r} must start with http:// or https://")
    async with httpx.AsyncClient(
        base_url=root,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=timeout,
        limits=httpx.Limits(max_connections=None),  # Callers bound their own concurrency.
    ) as http:
        client = Client(http, model or "")
        if model is None:
            try:
                client.model = (await client.models())[0]
            except RequestFailed as error:
                hint = f"; set {key_variable}" if error.status == 401 else ""
                raise TofuError(f"cannot list the server's models: {error}{hint}") from None
        yield client
