"""BERTScore (Zhang et al.) between descriptions, by its authors' package."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.journal import Entry, Journal, digest


class Score(Entry):
    f1: float


@dataclass
class BertScore:
    encoder: str
    layer: int | None
    """None takes the layer that the package recommends for `encoder`."""
    journal: Journal[Score]

    def __call__(self, first: str, second: str) -> float:
        key = digest(self.encoder, self.layer, first, second)
        if (score := self.journal.get(key)) is None:
            _, _, f1 = self._scorer.score([first], [second])
            score = self.journal.add(Score(key=key, f1=round(f1.item(), 4)))
        return score.f1

    @cached_property
    def _scorer(self) -> Any:
        try:
            from bert_score import BERTScorer
            from bert_score.utils import model2layers
        except ImportError:
            raise TofuError("BERTScore needs an extra: pip install '.[compairs]'") from None
        # The package knows the oldest models by their names without an owner.
        layer = self.layer or model2layers.get(self.encoder)
        layer = layer or model2layers.get(self.encoder.rpartition("/")[2])
        if layer is None:
            raise TofuError(f"BERTScore has no recommended layer for {self.encoder}: give --layer")
        return BERTScorer(model_type=self.encoder, num_layers=layer)
