"""Runs in each worker: watches one prefill, for the answer's log-probabilities and attention."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from vllm.distributed.parallel_state import get_pp_group
from vllm.model_executor.layers.attention import Attention

from vllm_tofu.integration.workers import WORKER

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerWrapperBase as Worker


@dataclass
class Reading:
    logprobs: Tensor
    """[A, vocabulary], for the A tokens of the answer."""
    effect: Tensor
    """[L]: how much the answer leans on each token that was read, if that was asked for."""


@dataclass
class WorkerReading:
    """One worker's: it may not have the last layer, and has only some heads."""

    logprobs: Tensor | None
    effect: Tensor | int


class Reader:
    def __init__(self, model: nn.Module, answer_length: int, with_attention: bool) -> None:
        self._model, self._length = model, answer_length
        # A prefill can come in several chunks.
        self._hidden: list[Tensor] = []
        self._attention: dict[Attention, list[list[Tensor]]] = defaultdict(list)
        self._hooks = ExitStack()
        if get_pp_group().is_last_rank:
            self._hooks.enter_context(model.register_forward_hook(self._after_model))
        for layer in model.modules():
            if with_attention and isinstance(layer, Attention):
                self._hooks.enter_context(layer.register_forward_pre_hook(self._before_attention))

    def _after_model(self, _: nn.Module, inputs: object, hidden: Tensor) -> None:
        self._hidden.append(hidden[-self._length :].clone())

    def _before_attention(self, layer: Attention, inputs: tuple[Tensor, ...]) -> None:
        queries, keys, values = inputs[:3]
        if keys is None:  # It reads an earlier layer's cache.
            return
        self._attention[layer].append([t.clone() for t in (queries[-self._length :], keys, values)])

    @torch.inference_mode()
    def finish(self) -> WorkerReading:
        self._hooks.close()
        logits = None
        if self._hidden:
            logits = self._model.compute_logits(torch.cat(self._hidden)[-self._length :])  # type: ignore[operator]
        total: Tensor | int = 0
        for layer, chunks in self._attention.items():
            queries, keys, values = (
                torch.cat(parts).flatten(1).unflatten(1, (-1, layer.head_size)).transpose(0, 1)
                for parts in zip(*chunks, strict=True)
            )
            total += effect(queries[:, -self._length :], keys, values, layer.impl.scale).cpu()
        return WorkerReading(
            None if logits is None else logits.float().log_softmax(-1).cpu(), total
        )


def effect(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """The squared change in the last tokens' attention outputs if each token were left out.

    To first order, a head's output moves by the token's weight times its value's distance from
    that output. The inputs are heads × tokens × dimensions.
    """
    shared = len(queries) // len(keys)
    keys, values = (t.float().repeat_interleave(shared, dim=0) for t in (keys, values))
    scores = queries.float() @ keys.mT * scale
    later = torch.ones_like(scores[0], dtype=torch.bool).triu(keys.shape[1] - queries.shape[1] + 1)
    weights = scores.masked_fill(later, -torch.inf).softmax(-1)
    return (weights * torch.cdist(weights @ values, values)).square().sum(0).mean(0)


def begin(worker: "Worker", answer_length: int, with_attention: bool) -> None:
    WORKER.of(worker).reader = Reader(worker.get_model(), answer_length, with_attention)


def finish(worker: "Worker") -> WorkerReading:
    state = WORKER.of(worker)
    reader, state.reader = state.reader, None
    assert reader
    return reader.finish()


def combine(shares: list[WorkerReading]) -> Reading:
    logprobs = next(share.logprobs for share in shares if share.logprobs is not None)
    return Reading(logprobs, torch.as_tensor(sum(share.effect for share in shares)))
