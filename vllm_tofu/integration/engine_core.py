"""Joins the queue to vLLM's engine core."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm import envs

from vllm_tofu.core.cloakroom import Cloakroom
from vllm_tofu.core.queue import Backlog, EncodeQueue
from vllm_tofu.integration import carrier, kv_cache, workers
from vllm_tofu.integration.state import ATTRIBUTE, State
from vllm_tofu.integration.utility import Call, Frames, pack, unpack
from vllm_tofu.integration.versions import step_is_half_sent
from vllm_tofu.messages import (
    SHUTTING_DOWN,
    Failure,
    Piece,
    Result,
    Status,
    Step,
    StepReport,
    Ticket,
)
from vllm_tofu.profiles.choice import choose
from vllm_tofu.settings import Config

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore, EngineCoreProc
    from vllm.v1.request import Request

WEIGHT_UPDATES = ("update_weights", "finish_weight_update", "reload_weights")


class CoreState:
    """vLLM finds it as the utility method of the attribute's name."""

    def __init__(self, core: "EngineCore", status: Status) -> None:
        self._core, self.status = core, status
        step_tokens = workers.step_tokens(core.vllm_config)
        self.queue = EncodeQueue(step_tokens, status.max_series_tokens)
        self.cloakroom = Cloakroom()
        self.closed = False
        self._watchers: list[Future[Frames]] = []
        self._arrived: list[tuple[Request, int]] = []

    def __call__(self, frames: Frames) -> Future[Frames]:
        message, reply = unpack(Call, frames), Future[Frames]()
        if message.submit:
            number = message.voucher

            def answer(done: Future[Result]) -> None:
                result = done.result()
                reply.set_result(
                    pack(result if number is None else self.cloakroom.hand_in(number, result))
                )

            if number is not None:
                self.cloakroom.reserve(number)
            self._submit(*message.submit).add_done_callback(answer)
        elif message.give_up:
            self.cloakroom.give_up(message.give_up)
            reply.set_result([])
        elif message.release:
            self.queue.release(message.release)
            reply.set_result([])
        elif message.known == self.status:
            self._watchers.append(reply)
        else:
            reply.set_result(pack(self.status))
        return reply

    def answer_now(self, calls: list[Frames]) -> list[Frames]:
        """For a core in the caller's process, which has no loop of its own."""
        replies = [self(frames) for frames in calls]
        while self.has_step():
            self.run_step()
        return [reply.result(timeout=0) for reply in replies]

    def has_step(self) -> bool:
        if self._core.model_executor.is_sleeping:
            return False
        return self.queue.has_step(self._backlog(), paused=self._core.is_scheduler_paused())

    def run_step(self, meanwhile: Callable[[], object] | None = None) -> None:
        """`meanwhile` is called if workers in other processes are still at it."""
        execute = partial(self._execute, meanwhile)
        self.queue.run_step(execute, self._backlog(), paused=self._core.is_scheduler_paused())

    def note_arrival(self, request: "Request", rows: int) -> None:
        self._arrived.append((request, rows))

    def reset(self) -> None:
        self.queue.reset()
        self.status = replace(self.status, epoch=self.queue.epoch)
        while self._watchers:
            self._watchers.pop().set_result(pack(self.status))

    def close(self) -> None:
        """Requests that hold a ticket finish, if vLLM finishes its own. No other gets one."""
        self.closed = True
        if not self._core.vllm_config.shutdown_timeout or self._core.is_sleeping():
            self.queue.fail_all(SHUTTING_DOWN)

    def _submit(self, ticket: Ticket, piece: Piece) -> Future[Result]:
        if self.closed and ticket not in self.queue:
            reason = SHUTTING_DOWN
        elif ticket.blocking and self._core.model_executor.is_sleeping:
            reason = "the model is asleep: wake it up first"
        else:
            return self.queue.submit(ticket, piece)
        refused = Future[Result]()
        refused.set_result(Result(failure=Failure(reason, HTTPStatus.SERVICE_UNAVAILABLE.value)))
        return refused

    def _backlog(self) -> Backlog:
        self._arrived = [
            (request, rows)
            for request, rows in self._arrived
            if not (request.num_computed_tokens or request.is_finished())
        ]
        by_priority = self._core.vllm_config.scheduler_config.policy == "priority"
        return [((r.priority * by_priority, r.arrival_time), rows) for r, rows in self._arrived]

    def _execute(self, meanwhile: Callable[[], object] | None, step: Step) -> StepReport:
        """Whatever this raises ends the engine, as an error in one of vLLM's steps does."""
        executor, timeout = self._core.model_executor, envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        send = partial(executor.collective_rpc, workers.step, timeout, args=(step,))
        # Only executors with these queues can be waited for later: Ray's older one cannot.
        if queues := getattr(executor, "response_mqs", None):
            pending = send(non_block=True)
            if meanwhile and not pending.done():
                meanwhile()
            # vLLM polls for a second after each reply. Encoding takes long, and may need that core.
            for queue in queues:
                if queue._spin_condition:
                    queue._spin_condition.last_read = 0
        reports = [report for report in (pending.result() if queues else send()) if report]
        failures = [report.failure for report in reports if report.failure]
        if 0 < len(failures) < len(reports):
            raise RuntimeError(
                f"only some ranks failed, and are out of step: {failures[0].message}"
            )
        return reports[0]


CORE = State(CoreState)


@contextmanager
def starting(core: "EngineCore", config: Config) -> Iterator[None]:
    """Readies the workers. They hold fusion's workspace inside, while vLLM sizes the KV cache."""
    rpc = core.model_executor.collective_rpc
    weights = rpc(workers.loaded_weights)[0]
    profile = choose(config.profile, core.vllm_config.model_config, weights)
    traits = rpc(workers.survey)[0]
    longest = min(rpc(workers.start, args=(profile, config.max_item_tokens)))
    yield
    rpc(workers.free_workspace)
    text = profile.model_dump_json() if profile else None
    CORE.set(
        core, CoreState(core, Status(text, weights, longest, kv_cache.layers_of(core), traits))
    )


def has_work(original: Callable[..., bool], core: "EngineCoreProc") -> bool:
    if (state := CORE.get(core)) is None:
        return original(core)
    if core.is_running():
        return original(core) or state.has_step()
    # A ticket lasts until its prompt has arrived, or its failure has been heard.
    return original(core) or not state.closed or bool(state.queue)


def step(original: Callable[..., bool], core: "EngineCoreProc") -> bool:
    vllms_step = cache(partial(original, core))  # Once, beside ours or after it.
    if state := CORE.get(core):
        if not core.is_running():  # By now it has read all that was sent before the signal.
            state.close()
        if state.has_step() and not step_is_half_sent(core):
            # Under async scheduling, the workers then decode while the rows travel back.
            state.run_step(vllms_step if core.batch_queue is not None else None)
        elif state.closed:
            time.sleep(0.001)  # The loop does not block now, and the input thread needs its turn.
    return vllms_step()


def reject_request(
    original: Callable[..., bool], core: "EngineCoreProc", request: "Request"
) -> bool:
    """One that has made its first trip was accepted long ago."""
    accepted = core.vllm_config.shutdown_timeout and carrier.rows_in(request.mm_features)
    return not accepted and original(core, request)


def redeem(
    original: Callable[..., object], core: "EngineCore", request: "EngineCoreRequest"
) -> object:
    """On the input thread, where an error fails only its request."""
    if state := CORE.get(core):
        carrier.redeem(request.mm_features or [], state.cloakroom.rows)
    return original(core, request)


def add_request(
    original: Callable[..., None],
    core: "EngineCore",
    request: "Request",
    *args: object,
    **kwargs: object,
) -> None:
    original(core, request, *args, **kwargs)
    if (state := CORE.get(core)) and (rows := carrier.rows_in(request.mm_features)):
        state.note_arrival(request, rows)


def reject_utility(
    original: Callable[..., bool], core: "EngineCoreProc", client: int, call_id: int, method: str
) -> bool:
    return method != ATTRIBUTE and original(core, client, call_id, method)


def reset_cache(
    original: Callable[..., object], core: "EngineCore", *args: object, **kwargs: object
) -> object:
    if state := CORE.get(core):
        state.reset()
    return original(core, *args, **kwargs)


def collective_rpc(
    original: Callable[..., object],
    core: "EngineCore",
    method: object,
    *args: object,
    **kwargs: object,
) -> object:
    if method in WEIGHT_UPDATES:
        return reset_cache(original, core, method, *args, **kwargs)
    return original(core, method, *args, **kwargs)
