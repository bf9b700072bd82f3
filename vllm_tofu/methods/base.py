"""What a method is. `Method` gets Algorithm 1's groups, and `Dropping` only their number."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from vllm_tofu.devices import take
from vllm_tofu.messages import Piece
from vllm_tofu.methods.series import Grouping, Series
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import ClassAttention
from vllm_tofu.rows import DROPPED, Encoded, Reduced
from vllm_tofu.settings import Settings


class EncoderView(Protocol):
    """What a method can ask of the model's encoder."""

    adapter: Adapter

    def encode(self, pieces: list[Piece], *, skip: bool = True) -> list[Encoded]:
        """As one batch, less what each one's rule lets it `skip`."""

    def encode_whole(self, item: Item) -> Encoded:
        """Alone, with every tile passing through the encoder."""

    def class_attention(self) -> AbstractContextManager[ClassAttention]:
        """Filled in by the one pass of the encoder inside."""


class Method(ABC):
    meets_any_target: ClassVar[bool] = False
    """It needs no search under `keep` and `budget`: `reduce_to` is called with the counts."""

    def check(self, adapter: Adapter, settings: Settings) -> None:
        """Raise a `SettingError` if it cannot run on this model with these settings."""
        return None

    def encode(self, encoder: EncoderView, pieces: list[Piece]) -> list[Encoded]:
        return encoder.encode(pieces)

    @abstractmethod
    def reduce(self, series: Series, grouping: Grouping) -> list[Reduced]:
        """Each image's result, given what Algorithm 1 found under the series' rule."""

    def reduce_to(self, series: Series, counts: list[int], tau: float | None) -> list[Reduced]:
        raise NotImplementedError


class Dropping(Method):
    """Keeps some rows as they are, and as many of each image as ToFu would."""

    meets_any_target = True

    @abstractmethod
    def choose(self, image: Encoded, count: int, seed: int) -> Tensor:
        """[count] indices into the image's visual rows, in any order."""

    def encode_all(self, encoder: EncoderView, pieces: list[Piece]) -> list[Encoded]:
        """Every row. Override this to learn more from the encoder, and leave that in `hints`."""
        return encoder.encode(pieces, skip=False)

    def encode(self, encoder: EncoderView, pieces: list[Piece]) -> list[Encoded]:
        return [
            replace(encoder.encode([piece])[0], unskipped=whole) if piece.job.rule.skip else whole
            for piece, whole in zip(pieces, self.encode_all(encoder, pieces), strict=True)
        ]

    def reduce(self, series: Series, grouping: Grouping) -> list[Reduced]:
        return self.reduce_to(series, series.counts(grouping.assignment), grouping.tau)

    def reduce_to(self, series: Series, counts: list[int], tau: float | None) -> list[Reduced]:
        results = []
        for index, (counted, count) in enumerate(zip(series.images, counts, strict=True)):
            image = counted.unskipped or counted
            wanted = min(max(count - image.layout_count, 1), image.visual_count)
            chosen = self.choose(image, wanted, (series.rule.seed + index) % 2**63)
            places = chosen.cpu().sort().values
            groups = places.new_full((image.visual_count,), DROPPED)
            groups[places] = torch.arange(len(places))
            results.append(image.reduced(places, take(image.visual, places), groups, tau))
        return results
