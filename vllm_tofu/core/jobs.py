"""The state of the jobs and the requests in the core's queue."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm_tofu.messages import Job, Piece, Result, Ticket


@dataclass(eq=False)
class SharedJob:
    """A job, which lives as long as any request that needs it."""

    job: Job
    epoch: int
    pieces: dict[int, Piece] = field(default_factory=dict)
    """Those that have arrived. They are kept until the job ends, in case of a reset."""
    sent: set[int] = field(default_factory=set)
    """Those that the workers have encoded."""
    results: dict[int, Result] = field(default_factory=dict)
    holders: list["Waiter"] = field(default_factory=list)
    alone: bool = False
    """Its batch failed, and only a run alone shows whose fault that was."""

    @property
    def tokens(self) -> int:
        return sum(self.job.sizes)

    @property
    def unsent(self) -> list[Piece]:
        return [piece for index, piece in self.pieces.items() if index not in self.sent]

    @property
    def is_done(self) -> bool:
        return len(self.results) == len(self.job.sizes)

    @property
    def is_being_reduced(self) -> bool:
        return len(self.sent) == len(self.job.sizes) and not self.is_done


@dataclass(eq=False)
class Waiter:
    """The request behind a ticket."""

    ticket: Ticket
    since: float = field(default_factory=time.perf_counter)
    started: float | None = None
    """When the first of its pieces went to the workers."""
    jobs: dict[str, SharedJob] = field(default_factory=dict)
    replies: dict[tuple[str, int], Future[Result]] = field(default_factory=dict)
    """Those that are still open, by job key and index."""
    finished_rows: int = 0

    @property
    def unsent_tokens(self) -> int:
        return sum(piece.item.tokens for job in self.jobs.values() for piece in job.unsent)
