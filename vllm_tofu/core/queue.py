"""Jobs wait here, and the workers get one bounded step of them between two of vLLM's."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from http import HTTPStatus

from vllm_tofu.core.jobs import SharedJob, Waiter
from vllm_tofu.messages import Failure, Piece, Result, Step, StepReport, Ticket

Backlog = list[tuple[tuple[int, float], int]]
"""The rank and visual tokens of each fused prompt that the scheduler has not begun."""


class EncodeQueue:
    def __init__(self, step_tokens: int, max_series_tokens: int) -> None:
        self._step_tokens, self._max_series_tokens = step_tokens, max_series_tokens
        self._waiters: dict[str, Waiter] = {}
        self._jobs: dict[str, SharedJob] = {}
        """Those that a new request may join."""
        self._on_device: dict[str, SharedJob] = {}
        self._forget: list[str] = []
        self._small_turn = False
        self.epoch = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket.name in self._waiters

    def submit(self, ticket: Ticket, piece: Piece) -> Future[Result]:
        waiter, key = self._waiters.setdefault(ticket.name, Waiter(ticket)), piece.job.key
        if key not in waiter.jobs:
            waiter.jobs[key] = self._jobs.setdefault(key, SharedJob(piece.job, self.epoch))
            waiter.jobs[key].holders.append(waiter)
        job = waiter.jobs[key]
        reply = waiter.replies.setdefault(piece.place, Future())
        if piece.index in job.results:
            self._reply(waiter, job, piece.index)
        else:
            job.pieces.setdefault(piece.index, piece)
        return reply

    def release(self, name: str) -> None:
        """The request has reached the scheduler, or has given up."""
        if (waiter := self._waiters.pop(name, None)) is None:
            return
        for reply in waiter.replies.values():
            reply.set_result(Result(failure=Failure("the request was withdrawn")))
        for job in waiter.jobs.values():
            job.holders.remove(waiter)
            if not job.holders:
                self._drop(job)

    def reset(self) -> None:
        """Outdate all rows made so far. Jobs under way start again."""
        self.epoch += 1
        for job in list(self._jobs.values()):
            if job.is_done:
                self._drop(job)
            elif not job.results:
                self._take_off_device(job)
                job.sent, job.epoch = set(), self.epoch

    def fail_all(self, message: str) -> None:
        for job in list(self._jobs.values()):
            self._fail(job, Failure(message, HTTPStatus.SERVICE_UNAVAILABLE.value))

    def has_step(self, backlog: Backlog, *, paused: bool) -> bool:
        if self._forget or any(job.is_being_reduced for job in self._on_device.values()):
            return True
        return next(self._candidates(backlog, paused), None) is not None

    def run_step(
        self, execute: Callable[[Step], StepReport], backlog: Backlog, *, paused: bool
    ) -> None:
        """While the scheduler is `paused`, only blocking requests are served."""
        batch, now = self._next_batch(backlog, paused), time.perf_counter()
        forget, self._forget = self._forget, []
        report = execute(Step([piece for _, piece in batch], forget))
        jobs = list(dict.fromkeys(job for job, _ in batch))
        for waiter in (waiter for job in jobs for waiter in job.holders):
            waiter.started = waiter.started or now
        if report.failure and len(jobs) == 1:
            self._fail(jobs[0], report.failure)
        elif report.failure:
            for job in jobs:
                job.alone = True
        else:
            for job, piece in batch:
                job.sent.add(piece.index)
                self._on_device[job.job.key] = job
        for (key, index), result in report.results.items():
            self._finish(self._on_device[key], index, result)
            if self._on_device[key].is_done:
                del self._on_device[key]

    def _next_batch(self, backlog: Backlog, paused: bool) -> list[tuple[SharedJob, Piece]]:
        """As many tokens as one of vLLM's steps has, and like that at least one image."""
        batch: list[tuple[SharedJob, Piece]] = []
        room, first, jobs = self._step_tokens, None, set[SharedJob]()
        for waiter, job in self._candidates(backlog, paused):
            if job in jobs or not self._fits_device(job, jobs):
                continue
            first = first or waiter
            if batch and (job.alone or batch[0][0].alone):
                break
            jobs.add(job)
            pieces = job.unsent
            while pieces and (not batch or pieces[0].item.tokens <= room):
                room -= pieces[0].item.tokens
                batch.append((job, pieces.pop(0)))
            if pieces:
                break
        taken = self._step_tokens - room
        self._small_turn = bool(first and not self._small_turn and first.unsent_tokens > taken)
        return batch

    def _candidates(self, backlog: Backlog, paused: bool) -> Iterator[tuple[Waiter, SharedJob]]:
        """By priority, then in order of arrival.

        A request that needs several steps gets every other one, and the smallest get the rest.
        """
        waiters = [waiter for waiter in self._waiters.values() if waiter.replies]
        in_transit = [w for w in self._waiters.values() if not w.replies]
        ahead = backlog + [(w.ticket.rank, w.finished_rows) for w in in_transit]
        waiters.sort(key=lambda w: (w.ticket.priority, w.unsent_tokens if self._small_turn else 0))
        large_one_waits = False
        for waiter in waiters:
            if not waiter.ticket.blocking:
                # One that has begun goes on: its rows would take up memory either way.
                begun = waiter.started or waiter.finished_rows
                waiting = sum(rows for rank, rows in ahead if rank <= waiter.ticket.rank)
                if paused or (waiting >= self._step_tokens and not begun):
                    continue
            for job in waiter.jobs.values():
                is_new_and_large = not job.sent and job.tokens > self._step_tokens
                if not job.unsent or (is_new_and_large and large_one_waits):
                    continue
                if self._fits_device(job, set()):
                    yield waiter, job
                elif is_new_and_large:  # Later ones must not take the room that it waits for.
                    large_one_waits = True

    def _fits_device(self, job: SharedJob, joining: set[SharedJob]) -> bool:
        """The workspace holds the longest series, and a step's worth beside it."""
        if job.sent:
            return True
        others = {*self._on_device.values(), *joining}
        if job.tokens <= self._step_tokens:
            small = sum(other.tokens for other in others if other.tokens <= self._step_tokens)
            return small + job.tokens <= self._step_tokens
        large = sum(other.tokens for other in others if other.tokens > self._step_tokens)
        return not large or large + job.tokens <= self._max_series_tokens

    def _finish(self, job: SharedJob, index: int, result: Result) -> None:
        job.results[index] = replace(result, epoch=job.epoch)
        for waiter in job.holders:
            self._reply(waiter, job, index)
        if job.is_done:
            job.pieces.clear()
            if result.failure or job.epoch != self.epoch:
                self._unlist(job)

    def _reply(self, waiter: Waiter, job: SharedJob, index: int) -> None:
        if reply := waiter.replies.pop((job.job.key, index), None):
            result = job.results[index]
            waiter.finished_rows += len(result.image.rows) if result.image else 0
            waited = (waiter.started or time.perf_counter()) - waiter.since
            reply.set_result(replace(result, queue_seconds=waited))

    def _fail(self, job: SharedJob, failure: Failure) -> None:
        self._take_off_device(job)
        for index in range(len(job.job.sizes)):
            if index not in job.results:
                self._finish(job, index, Result(failure=failure))

    def _drop(self, job: SharedJob) -> None:
        self._take_off_device(job)
        self._unlist(job)

    def _take_off_device(self, job: SharedJob) -> None:
        if self._on_device.get(job.job.key) is job:
            self._forget.append(self._on_device.pop(job.job.key).job.key)

    def _unlist(self, job: SharedJob) -> None:
        if self._jobs.get(job.job.key) is job:
            del self._jobs[job.job.key]
