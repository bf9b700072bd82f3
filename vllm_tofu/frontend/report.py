"""What a request saved: the `tofu` object of its response."""

from dataclasses import asdict, dataclass, field
from typing import Self

from vllm_tofu.messages import Result
from vllm_tofu.rows import Reduced


@dataclass
class ImageReport:
    tokens_in: int
    tokens_encoded: int
    tokens_out: int
    tau: float | None = None
    cached: bool = False
    encoder_work: float = 1

    @classmethod
    def untouched(cls, tokens: int) -> Self:
        return cls(tokens, tokens, tokens)

    @classmethod
    def of(cls, image: Reduced, cached: bool) -> Self:
        counts = len(image.groups), image.tokens_encoded, len(image.rows)
        return cls(*counts, image.tau, cached, round(image.encoder_work, 4))


@dataclass
class Report:
    rule: str
    preset: str | None = None
    positions: str = "keep"
    images: list[ImageReport] = field(default_factory=list)
    queue_seconds: float = 0
    encode_seconds: float = 0
    fuse_seconds: float = 0
    kv_bytes_saved: int = 0

    @property
    def tokens_in(self) -> int:
        return sum(image.tokens_in for image in self.images)

    @property
    def tokens_encoded(self) -> int:
        return sum(image.tokens_encoded for image in self.images)

    @property
    def tokens_out(self) -> int:
        return sum(image.tokens_out for image in self.images)

    @property
    def encoder_work(self) -> float:
        saved = sum((1 - image.encoder_work) * image.tokens_in for image in self.images)
        return round(1 - saved / max(self.tokens_in, 1), 4)

    def add_times(self, other: "Report | Result") -> None:
        self.queue_seconds = max(self.queue_seconds, other.queue_seconds)
        self.encode_seconds += other.encode_seconds
        self.fuse_seconds += other.fuse_seconds

    def extend(self, other: "Report") -> None:
        self.rule, self.preset, self.positions = other.rule, other.preset, other.positions
        self.images += other.images
        self.kv_bytes_saved += other.kv_bytes_saved
        self.add_times(other)

    def as_dict(self) -> dict[str, object]:
        return {
            "rule": self.rule,
            "preset": self.preset,
            "positions": self.positions,
            "tokens_in": self.tokens_in,
            "tokens_encoded": self.tokens_encoded,
            "tokens_out": self.tokens_out,
            "encoder_work": self.encoder_work,
            "encode_ms": round(self.encode_seconds * 1000, 1),
            "fuse_ms": round(self.fuse_seconds * 1000, 1),
            "images": [asdict(image) for image in self.images],
        }
