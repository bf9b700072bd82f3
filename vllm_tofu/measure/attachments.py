"""The images and videos in the body of a chat or Responses request."""

import base64
import hashlib
import io
from dataclasses import dataclass

from PIL import Image, ImageOps

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.jsonl import Json

_URL_KEYS = ("image_url", "video_url")
_PART_TYPES = ("input_image", *_URL_KEYS)


@dataclass(frozen=True)
class Attachment:
    """A view of one content part: changing it changes the body."""

    part: Json

    @property
    def is_video(self) -> bool:
        return bool(self.part.get("video_url"))

    @property
    def _key(self) -> str:
        return "video_url" if self.is_video else "image_url"

    @property
    def url(self) -> str:
        """Empty where the part only names something that a server has stored."""
        value = self.part.get(self._key)
        url = value.get("url") if isinstance(value, dict) else value
        return url if isinstance(url, str) else ""

    def replace_url(self, url: str) -> None:
        value = self.part[self._key]
        self.part[self._key] = value | {"url": url} if isinstance(value, dict) else url

    @property
    def is_inline_image(self) -> bool:
        return not self.is_video and self.url.startswith("data:")

    def content(self) -> bytes:
        """Of a data URL."""
        try:
            return base64.b64decode(self.url.partition(",")[2])
        except ValueError:
            raise TofuError("an image's data URL is not valid base64") from None

    def digest(self) -> str:
        """Of an image's bytes, or of the URL of a video or a linked file."""
        data = self.content() if self.is_inline_image else self.url.encode(errors="replace")
        return hashlib.sha256(data).hexdigest()

    def picture(self) -> Image.Image:
        """Turned as the server would turn it."""
        if not self.is_inline_image:
            raise TofuError("a video or a linked image cannot be resized here; use via=")
        try:
            with Image.open(io.BytesIO(self.content())) as image:
                mode = "RGBA" if image.has_transparency_data else "RGB"
                return ImageOps.exif_transpose(image).convert(mode)
        except (OSError, Image.DecompressionBombError):
            raise TofuError("a data URL holds no readable image") from None

    def make_new(self, nonce: str) -> None:
        """vLLM's processor and encoder caches ignore `cache_salt`. They go by a part's `uuid`,
        or else by its bytes, and decoders skip bytes after an image's end."""
        if self.is_inline_image:
            data = base64.b64encode(self.content() + nonce.encode()).decode()
            self.replace_url(f"{self.url.partition(',')[0]},{data}")
            self.part.pop("uuid", None)
        else:
            self.part["uuid"] = f"{nonce}-{self.digest()}"


def turns_of(body: Json) -> list[Json]:
    turns = body.get("messages", body.get("input"))
    return [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []


def parts_of(turn: Json) -> list[Json]:
    content = turn.get("content", turn.get("output"))
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def attachments(body: Json) -> list[Attachment]:
    return [
        Attachment(part)
        for turn in turns_of(body)
        for part in parts_of(turn)
        if part.get("type") in _PART_TYPES or any(part.get(key) for key in _URL_KEYS)
    ]
