"""Takes jobs through select, encode and reduce, one bounded step at a time.

A job that is larger than a step stays here, on the device, until it is finished or forgotten.
"""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field
from http import HTTPStatus

import torch

from vllm_tofu.devices import fetch, wait_for
from vllm_tofu.errors import Refusal
from vllm_tofu.kernels.steps import Steps
from vllm_tofu.messages import Failure, Job, Piece, Result, Step, StepReport
from vllm_tofu.methods import METHODS
from vllm_tofu.methods.base import EncoderView
from vllm_tofu.methods.importance import Importance
from vllm_tofu.methods.series import Series
from vllm_tofu.rows import Encoded, Reduced
from vllm_tofu.worker.reduce import reduce

logger = logging.getLogger("vllm.tofu")

SHORTEST_SLICE = 0.02
"""Seconds that scanning gets in a step, however fast the encoder is."""


@dataclass
class _Progress:
    job: Job
    encoded: dict[int, Encoded] = field(default_factory=dict)
    reduced: dict[int, Reduced] = field(default_factory=dict)
    """Those that have not been handed out yet."""
    failure: Failure | None = None
    from_client: bool = False
    """Some of its rows are embeddings that a client sent."""
    encode_seconds: float = 0
    fuse_seconds: float = 0

    @property
    def tokens(self) -> int:
        return sum(self.job.sizes)


@dataclass
class _Reduction:
    """Jobs that are scanned together."""

    members: list[_Progress]
    steps: Steps[list[list[Reduced]]]


class Stages:
    def __init__(
        self,
        encoder: EncoderView,
        importance: Importance | None,
        device: torch.device,
        step_tokens: int,
        *,
        reduces: bool,
    ) -> None:
        """All ranks of a sharded encoder encode, and one of them `reduces` for all."""
        self._encoder, self._importance, self._device = encoder, importance, device
        self._step_tokens, self._reduces = step_tokens, reduces
        self._jobs: dict[str, _Progress] = {}
        self._reductions: list[_Reduction] = []
        self._seconds_per_token = 0.0

    @torch.inference_mode()
    def step(self, step: Step) -> StepReport:
        """A request's error is a value. One that leaves the device unusable is raised."""
        self._forget(step.forget)
        try:
            if step.pieces:
                self._encode(step.pieces)
        except Exception as error:
            from_client = any(piece.item.is_embeddings for piece in step.pieces)
            return StepReport(failure=self._failure(error, from_client))
        # Scanning may take as long as encoding a full step, which stock does beside a prefill.
        seconds = max(self._seconds_per_token * self._step_tokens, SHORTEST_SLICE)
        self._reduce_until(time.perf_counter() + seconds)
        return StepReport(self._hand_out())

    def _forget(self, keys: list[str]) -> None:
        for key in keys:
            self._jobs.pop(key, None)
        self._reductions = [r for r in self._reductions if any(map(self._is_wanted, r.members))]

    def _is_wanted(self, progress: _Progress) -> bool:
        return self._jobs.get(progress.job.key) is progress

    def _encode(self, pieces: list[Piece]) -> None:
        started = time.perf_counter()
        by_method = defaultdict(list)
        for piece in pieces:
            by_method[piece.job.rule.method].append(piece)
        encoded = [
            pair
            for name, alike in by_method.items()
            for pair in zip(alike, METHODS[name].encode(self._encoder, alike), strict=True)
        ]
        if not self._reduces:
            return
        seconds = (time.perf_counter() - started) / sum(piece.item.tokens for piece in pieces)
        # A small or first batch is slow for its size, so the slice follows a fall at once.
        self._seconds_per_token = min(seconds, self._seconds_per_token * 1.1 or seconds)
        complete = []
        for piece, image in encoded:
            progress = self._jobs.setdefault(piece.job.key, _Progress(piece.job))
            progress.encoded[piece.index] = image
            progress.from_client |= piece.item.is_embeddings
            progress.encode_seconds += seconds * piece.item.tokens
            if len(progress.encoded) == len(piece.job.sizes):
                complete.append(progress)
        self._begin([job for job in complete if job.tokens <= self._step_tokens])
        for large in (job for job in complete if job.tokens > self._step_tokens):
            self._begin([large])

    def _begin(self, members: list[_Progress]) -> None:
        batch = [Series([p.encoded[n] for n in sorted(p.encoded)], p.job.rule) for p in members]
        if batch:
            self._reductions.append(_Reduction(members, reduce(batch, self._importance)))

    def _reduce_until(self, deadline: float) -> None:
        """The smallest goes first, and each gets some of every step, so that none starves."""
        self._reductions.sort(key=lambda found: sum(member.tokens for member in found.members))
        for reduction in list(self._reductions):
            started = time.perf_counter()
            while self._advance(reduction) and time.perf_counter() < deadline:
                pass
            seconds = (time.perf_counter() - started) / sum(
                member.tokens for member in reduction.members
            )
            for member in reduction.members:
                member.fuse_seconds += seconds * member.tokens

    def _advance(self, reduction: _Reduction) -> bool:
        """Whether it has more to do."""
        members = reduction.members
        try:
            next(reduction.steps)
            return True
        except StopIteration as stop:
            for member, images in zip(members, stop.value, strict=True):
                member.encoded, member.reduced = {}, dict(enumerate(images))
        except Exception as error:
            if len(members) == 1:
                members[0].failure = self._failure(error, members[0].from_client)
            else:  # Only a run alone shows whose fault it was.
                self._raise_if_fatal(error)
                for member in members:
                    self._begin([member])
        self._reductions = [other for other in self._reductions if other is not reduction]
        return False

    def _hand_out(self) -> dict[tuple[str, int], Result]:
        """Finished images, the smallest jobs' first, up to about a step's worth of rows."""
        results: dict[tuple[str, int], Result] = {}
        room = self._step_tokens
        for progress in sorted(self._jobs.values(), key=lambda progress: progress.tokens):
            key, sizes = progress.job.key, progress.job.sizes
            if progress.failure:
                results |= {(key, n): Result(failure=progress.failure) for n in range(len(sizes))}
                del self._jobs[key]
            while progress.reduced and room > 0:
                index, image = progress.reduced.popitem()
                room -= len(image.rows)
                share = sizes[index] / progress.tokens
                results[key, index] = Result(
                    image,
                    encode_seconds=progress.encode_seconds * share,
                    fuse_seconds=progress.fuse_seconds * share,
                )
                if not progress.reduced:
                    del self._jobs[key]
        images = [result.image for result in results.values() if result.image]
        for image, rows in zip(images, fetch([image.rows for image in images]), strict=True):
            image.rows = rows
        return results

    def _failure(self, error: Exception, from_client: bool) -> Failure:
        self._raise_if_fatal(error)
        if isinstance(error, Refusal):
            return Failure(str(error), error.status.value, error.field)
        logger.error("tofu could not encode or reduce a batch", exc_info=error)
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return Failure("the encoder ran out of memory", HTTPStatus.SERVICE_UNAVAILABLE.value)
        if from_client:
            message = f"the supplied embeddings cannot be used: {error}"
            return Failure(message, HTTPStatus.BAD_REQUEST.value)
        return Failure(f"encoding failed: {error}")

    def _raise_if_fatal(self, error: Exception) -> None:
        if isinstance(error, torch.AcceleratorError | torch.distributed.DistError):
            raise error
        # Libraries report a broken device in their own ways, but it fails every wait.
        wait_for(self._device)
