"""The utility call by which a front end reaches the core's state object, awaited or blocking."""

import asyncio
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core_client import AsyncMPClient, InprocClient, SyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_tofu.integration.state import ATTRIBUTE
from vllm_tofu.messages import Piece, Status, Ticket

Frames = list[bytes]
_Message = TypeVar("_Message")

# Received tensors are views of the message's bytes, and nothing writes to them.
warnings.filterwarnings("ignore", "The given buffer is not writable", module="vllm.v1.serial_utils")


@dataclass
class Call:
    """One thing to ask. `submit` is answered with a `Result`, and `known` with a `Status`."""

    submit: tuple[Ticket, Piece] | None = None
    voucher: int | None = None
    """With `submit`: keep the rows under this number."""
    release: str | None = None
    """A ticket's name."""
    give_up: list[int] | None = None
    """Vouchers."""
    known: Status | None = None
    """With none of the others: answer once the status is not this one."""


def pack(message: object) -> Frames:
    """vLLM's utility calls forget tensor types, so messages cross as bytes."""
    return list(MsgpackEncoder().encode(message))


def unpack(kind: type[_Message], frames: Frames) -> _Message:
    return MsgpackDecoder(kind).decode(frames)


def _as_arrays(message: Call) -> list[np.ndarray]:
    """vLLM copies bytes into its message, and sends an array as a frame of its own."""
    return [np.frombuffer(frame, np.uint8) for frame in pack(message)]


def decode(original: Callable[..., object], decoder: MsgpackDecoder, frames: Frames) -> object:
    """In the core: puts such frames back in their places, which an untyped call does not."""
    message = original(decoder, frames)
    match message:
        case [_, _, str(method), [list(arrays)]] if method == ATTRIBUTE:
            arrays[:] = [frames[data] if isinstance(data, int) else data for *_, data in arrays]
    return message


async def call(client: AsyncMPClient, engine: bytes, message: Call) -> Frames:
    # vLLM leaves a utility call unanswered if the engine dies; only its reader ends.
    client._ensure_output_queue_task()
    reader = client.resources.output_queue_task
    reply = asyncio.ensure_future(
        client._call_utility_async(ATTRIBUTE, _as_arrays(message), engine=engine)
    )
    try:
        await asyncio.wait([reply, reader], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise EngineDeadError
        return reply.result()
    finally:
        reply.cancel()


def call_blocking(client: SyncMPClient | InprocClient, messages: list[Call]) -> list[Frames]:
    if isinstance(client, InprocClient):
        return getattr(client.engine_core, ATTRIBUTE).answer_now(list(map(pack, messages)))
    # vLLM's `call_utility` takes one at a time, and would wait for ever on an engine that died.
    replies = []
    for message in messages:
        call_id = uuid.uuid4().int >> 64
        replies.append(client.utility_results.setdefault(call_id, Future[Frames]()))
        client._send_input(
            EngineCoreRequestType.UTILITY, (0, call_id, ATTRIBUTE, (_as_arrays(message),))
        )
    while wait(replies, timeout=1).not_done:
        client.ensure_alive()
    return [reply.result() for reply in replies]
