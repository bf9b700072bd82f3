"""An API server's front end: it follows the core's status, and knows who waits for the encoder."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vllm.v1.engine.exceptions import EngineDeadError

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.audit import Auditor
from vllm_tofu.frontend.vouchers import Vouchers
from vllm_tofu.frontend.waiting import Place, WaitingRoom
from vllm_tofu.integration.audits import AuditRequests
from vllm_tofu.integration.decoded import DecodedFiles
from vllm_tofu.integration.flags import FROM_COMMAND_LINE
from vllm_tofu.integration.front_end import FrontEnd
from vllm_tofu.integration.prompts import PromptDict
from vllm_tofu.integration.proof import ANSWER_TOKENS
from vllm_tofu.integration.startup import switched_on
from vllm_tofu.integration.state import State
from vllm_tofu.integration.utility import Call, Frames, call, unpack
from vllm_tofu.measure.divergence import Steps
from vllm_tofu.messages import Piece, Result, Status, Ticket

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.output_processor import OutputProcessor


class ServedFrontEnd(FrontEnd):
    def __init__(self, engine: "AsyncLLM") -> None:
        super().__init__(engine.input_processor)
        self.room = WaitingRoom(self.config)
        self.decoded = DecodedFiles(self.vllm_config.model_config.multimodal_config)
        self.load: Counter[bytes] = Counter()
        """The visual tokens that wait at each data-parallel engine."""
        self._client, self._outputs = engine.engine_core, engine.output_processor
        parallel = self.vllm_config.parallel_config
        self._is_only_engine = (
            len(self._client.core_engines) == 1 and not parallel.enable_elastic_ep
        )
        self._first_status: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[object]] = set()
        self.closing = False
        self.proof: asyncio.Task[None] | None = None
        self.audits = AuditRequests(engine)
        self.auditor = Auditor(self.audits)
        SERVED.set(self._outputs, self)

    def connect(self) -> asyncio.Future[None]:
        """Done once the pipeline is there."""
        self._first_status = self._first_status or asyncio.create_task(self._connect())
        return asyncio.shield(self._first_status)

    def least_loaded_engine(self) -> bytes:
        return min(self._client.core_engines, key=lambda engine: self.load[engine])

    async def call(self, engine: bytes, message: Call) -> Frames:
        return await call(self._client, engine, message)

    async def submit(self, engine: bytes, ticket: Ticket, piece: Piece) -> Result:
        # Among several engines, the second trip may go to another, and must carry its rows.
        voucher = self._vouchers.issue() if self._is_only_engine else None
        message = Call((ticket, piece), None if voucher is None else int(voucher))
        result = unpack(Result, await self.call(engine, message))
        if result.image:
            result.image.voucher = voucher
        return result

    def in_background(self, work: Coroutine[object, None, object]) -> None:
        async def unless_dead() -> None:
            with suppress(EngineDeadError):
                await work

        self._background.add(task := asyncio.create_task(unless_dead()))
        task.add_done_callback(self._background.discard)

    def enter(self, place: Place) -> None:
        self.room.enter(place)
        self._outputs._update_admission_stats()

    def leave(self, place: Place) -> None:
        self.room.leave(place)
        self._outputs._update_admission_stats()

    def _give_up(self, vouchers: list[int]) -> None:
        if not self.closing:
            self.in_background(self.call(self._client.core_engines[0], Call(give_up=vouchers)))

    async def _connect(self) -> None:
        self._vouchers = Vouchers(self._give_up)
        await self._ask_status(None)
        for rank, engine in list(enumerate(self._client.core_engines))[1:]:
            await self._agree_with(rank, engine)
        self.in_background(self._follow())

    async def _agree_with(self, rank: int, engine: bytes) -> None:
        """An engine on another node has its own command line, files and device."""
        advice = "start every node with the same --plugin and --tofu-config"
        try:
            theirs = unpack(Status, await self.call(engine, Call()))
        except Exception as error:
            raise TofuError(f"engine {rank} does not answer ({error}): {advice}") from None
        # Under this filter each engine reads only its own experts, so the fingerprints differ.
        own_experts = self.vllm_config.parallel_config.enable_ep_weight_filter
        same_weights = own_experts or theirs.weights == self.status.weights
        if theirs.profile != self.status.profile or not same_weights:
            raise TofuError(f"engine {rank} has another profile or other weights: {advice}")
        limits = self.pipeline.limits
        self.pipeline.limits = replace(limits, series=min(limits.series, theirs.max_series_tokens))

    async def _follow(self) -> None:
        """A reset reaches only one of several API servers, so each hears of it from the core."""
        while True:
            await self._ask_status(self.status)

    async def _ask_status(self, known: Status | None) -> None:
        self.hear(unpack(Status, await self.call(self._client.core_engines[0], Call(known=known))))


SERVED = State(ServedFrontEnd)
_within_proof = ContextVar("tofu_proof", default=False)


def start(
    original: Callable[..., None], engine: "AsyncLLM", *args: object, **kwargs: object
) -> None:
    original(engine, *args, **kwargs)
    if switched_on(engine.vllm_config):
        front_end = ServedFrontEnd(engine)
        if engine.output_handler:  # Otherwise there is no loop yet, and the first request connects.
            front_end.connect()


async def prove_first(original: Callable[..., Awaitable[object]], engine: "AsyncLLM") -> object:
    """A server awaits this before it listens. So does each request, the proof's own among them."""
    front_end = SERVED.get(engine.renderer)
    if front_end and not _within_proof.get():
        front_end.proof = front_end.proof or asyncio.create_task(_prove(front_end))
        try:
            await asyncio.shield(front_end.proof)
        except TofuError as error:
            raise SystemExit(f"tofu: {error}") if FROM_COMMAND_LINE else error from None
    return await original(engine)


async def _prove(front_end: ServedFrontEnd) -> None:
    async def answer(prompt: PromptDict) -> Steps:
        return await front_end.audits.greedy(prompt, None)([], ANSWER_TOKENS)

    _within_proof.set(True)
    await front_end.connect()
    await front_end.prove(_ProofCourier(front_end), answer)


@dataclass
class _ProofCourier:
    front_end: ServedFrontEnd

    async def fetch(self, pieces: list[Piece], shortest: int) -> list[Result]:
        engine, ticket = self.front_end.least_loaded_engine(), Ticket(uuid.uuid4().hex)
        replies = [await self.front_end.call(engine, Call(submit=(ticket, p))) for p in pieces]
        await self.front_end.call(engine, Call(release=ticket.name))
        return [unpack(Result, reply) for reply in replies]


def shutdown(
    original: Callable[..., None], engine: "AsyncLLM", *args: object, **kwargs: object
) -> None:
    # vLLM also calls this on an engine that failed to start, and on one that has died.
    front_end = SERVED.get(engine.renderer) if hasattr(engine, "renderer") else None
    if front_end and not engine.errored:
        front_end.closing = True
    original(engine, *args, **kwargs)


def count_requests(original: Callable[..., int], outputs: "OutputProcessor") -> int:
    front_end = SERVED.get(outputs)
    return original(outputs) + (
        front_end.room.sequences - front_end.audits.own_share()[0] if front_end else 0
    )


def count_tokens(original: Callable[..., int], outputs: "OutputProcessor") -> int:
    front_end = SERVED.get(outputs)
    return original(outputs) + (
        front_end.room.tokens - front_end.audits.own_share()[1] if front_end else 0
    )
