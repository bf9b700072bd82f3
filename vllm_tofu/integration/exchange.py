"""One HTTP request's first trips, and its place in the queues until the scheduler has it."""

import asyncio
import random
import uuid
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm_tofu.errors import Refusal
from vllm_tofu.frontend.metrics import PresetMetrics
from vllm_tofu.frontend.pipeline import Rewritten
from vllm_tofu.frontend.report import Report
from vllm_tofu.frontend.waiting import Place
from vllm_tofu.integration.front_end import as_vllm_errors
from vllm_tofu.integration.prompts import PromptDict, RenderedPrompt
from vllm_tofu.integration.served import ServedFrontEnd
from vllm_tofu.integration.state import State
from vllm_tofu.integration.utility import Call
from vllm_tofu.measure.workers import run_all
from vllm_tofu.messages import SHUTTING_DOWN, Piece, Result, Ticket

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.multimodal.media.base import MediaWithBytes
    from vllm.multimodal.media.image import ImageMediaIO
    from vllm.v1.engine.async_llm import AsyncLLM

GRACE_SECONDS = 10
"""How long a fused prompt keeps its place. A stream that nobody reads never hands it over."""

Fused = tuple[RenderedPrompt, Rewritten[RenderedPrompt]]
"""A prompt, and what became of it."""


@dataclass
class Exchange:
    front_end: ServedFrontEnd
    handler: "GenerateBaseServing"
    metrics: PresetMetrics
    priority: int
    over_http: bool
    """A batch file has nobody to try again."""
    top_level_settings: dict[str, object]
    salt: str | None
    concerns_us: bool = False
    report: Report = field(default_factory=lambda: Report("off"))
    places: list[Place] = field(default_factory=list)
    prompts: dict[int, tuple[PromptDict, RenderedPrompt | None]] = field(default_factory=dict)
    """Those with images, by `id`, each with its unreduced form if it was drawn for the audit."""
    put_off: list[tuple[int, Callable[[], Awaitable[Fused]]]] | None = None
    """While a batch is rendered: each prompt's visual tokens, and the rest of the work on it."""
    _trips: int = 0
    _ticket: tuple[bytes, Ticket] | None = None
    """With the engine that has it."""
    _expiry: asyncio.TimerHandle | None = None

    def check_open(self) -> None:
        if self.front_end.closing and not self._ticket:
            raise Refusal(SHUTTING_DOWN, HTTPStatus.SERVICE_UNAVAILABLE)

    async def first_trip(self, pieces: list[Piece], place: Place) -> list[Result]:
        if self.over_http:
            self.front_end.room.check(place, own=len(self.places))
        self.handler.engine_client.check_admission(place.sequences)
        self._stop_expiry()
        self.front_end.enter(place)
        self.places.append(place)
        self.metrics.waiting.inc()
        self._trips += 1
        try:
            results = await self._send(pieces)
        except BaseException:
            if self._trips == 1:  # A piece that came after its ticket's release would stay.
                self.leave()
            raise
        finally:
            self.metrics.waiting.dec()
            self._trips -= 1
        self.front_end.room.resize(place, sum(r.image.nbytes for r in results if r.image))
        if not self._trips:
            self._expiry = asyncio.get_running_loop().call_later(GRACE_SECONDS, self.leave)
        return results

    def accept(self, prompt: RenderedPrompt, outcome: Rewritten[RenderedPrompt]) -> PromptDict:
        """Notes what became of a prompt, and returns it as vLLM is to have it."""
        if prompt.slots:
            self.report.extend(outcome.report)
            drawn = outcome.images and random.random() < self.front_end.config.audit
            self.prompts[id(outcome.prompt.data)] = outcome.prompt.data, prompt if drawn else None
        return outcome.prompt.data

    def engine_in_shutdown(self, prompt: PromptDict) -> bytes:
        """The one that waits for this prompt. Any other would abort it, or has ended."""
        if not self._ticket or self.front_end.prompt(prompt).slots or "mm_kwargs" not in prompt:
            raise Refusal(SHUTTING_DOWN, HTTPStatus.SERVICE_UNAVAILABLE)
        return self._ticket[0]

    def hand_over(self) -> None:
        """One of its prompts has gone to the scheduler."""
        if self.places:
            self.front_end.leave(self.places.pop(0))
        if not self.places:
            self.leave()

    def leave(self) -> None:
        self._stop_expiry()
        while self.places:
            self.front_end.leave(self.places.pop())
        if self._ticket:
            (engine, ticket), self._ticket = self._ticket, None
            self.front_end.in_background(self.front_end.call(engine, Call(release=ticket.name)))

    async def _send(self, pieces: list[Piece]) -> list[Result]:
        front_end, tokens = self.front_end, sum(piece.item.tokens for piece in pieces)
        if self._ticket is None:
            ticket = Ticket(uuid.uuid4().hex, self.priority)
            self._ticket = front_end.least_loaded_engine(), ticket
        engine, ticket = self._ticket

        async def submit(piece: Piece) -> Result:
            result = await front_end.submit(engine, ticket, piece)
            if result.failure:
                raise result.failure.as_error()
            return result

        front_end.load[engine] += tokens
        try:
            return await run_all(pieces, submit, len(pieces))
        finally:
            front_end.load[engine] -= tokens

    def _stop_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None


current: ContextVar[Exchange | None] = ContextVar("tofu_exchange", default=None)
READER: State[partial["MediaWithBytes"]] = State(partial)


def note_reader(
    original: Callable[..., None], reader: "ImageMediaIO", *args: object, **kwargs: object
) -> None:
    """It will decode on a thread that does not see `current`."""
    original(reader, *args, **kwargs)
    if exchange := current.get():
        READER.set(reader, partial(exchange.front_end.decoded.load, exchange.salt))


def load_bytes(
    original: Callable[..., "MediaWithBytes"], reader: "ImageMediaIO", data: bytes
) -> "MediaWithBytes":
    load = READER.get(reader)
    return load(original, reader, data) if load else original(reader, data)


def check_admission(
    original: Callable[..., None], engine: "AsyncLLM", n: int = 1, request_id: str | None = None
) -> None:
    """vLLM checks again as it adds a request, and by then one that was let in has been encoded."""
    exchange = current.get()
    if not (request_id and exchange and exchange.places):
        original(engine, n, request_id)


async def add_request(
    original: Callable[..., Awaitable[object]],
    engine: "AsyncLLM",
    request_id: str,
    prompt: PromptDict,
    *args: object,
    **kwargs: object,
) -> object:
    exchange = current.get()
    if exchange is None:
        return await original(engine, request_id, prompt, *args, **kwargs)
    try:
        if exchange.front_end.closing:
            with as_vllm_errors():
                waiting = exchange.engine_in_shutdown(prompt)
            if len(engines := engine.engine_core.core_engines) > 1:
                kwargs["data_parallel_rank"] = engines.index(waiting)
        return await original(engine, request_id, prompt, *args, **kwargs)
    finally:
        exchange.hand_over()
