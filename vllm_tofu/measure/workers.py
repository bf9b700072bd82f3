"""Many requests, a few at a time, under a progress bar."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Generic, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import RequestFailed
from vllm_tofu.measure.journal import Entry, Journal

_Each = TypeVar("_Each")
_Found = TypeVar("_Found")
MAX_UNANSWERED = 5
LOG_SECONDS = 60


class _Progress(Progress):
    """A log gets no bar until the end, so it gets a line now and then."""

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        (task,) = (task for task in self.tasks if task.id == task_id)
        is_due = (task.elapsed or 0) >= task.fields.get("due", LOG_SECONDS)
        if is_due and not self.console.is_interactive:
            self.update(task_id, due=(task.elapsed or 0) + LOG_SECONDS)
            done = f"{task.completed:.0f} of {task.total:.0f}"
            self.console.print(f"{task.description}: {done}", markup=False)


def progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return _Progress(*columns, console=Console(stderr=True), refresh_per_second=2)


async def run_all(
    items: Collection[_Each], work: Callable[[_Each], Awaitable[_Found]], concurrency: int
) -> list[_Found]:
    """Works on `concurrency` items at a time, until all are done or one fails."""
    remaining = enumerate(items)
    results: dict[int, _Found] = {}

    async def worker() -> None:
        for index, item in remaining:
            results[index] = await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(items))):
                group.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(items))]


async def for_each(
    items: Collection[_Each], work: Callable[[_Each], Awaitable[None]], concurrency: int, title: str
) -> None:
    with progress_bar() as bar:
        task = bar.add_task(title, total=len(items))

        async def counted(item: _Each) -> None:
            await work(item)
            bar.advance(task)

        await run_all(items, counted, concurrency)


class Attempt(Entry):
    error: str | None = None


A = TypeVar("A", bound=Attempt)


class Attempts(Generic[A]):
    """Requests that are made once if they succeed, and again in the next run if they fail."""

    def __init__(self, journal: Journal[A]) -> None:
        self._journal = journal
        self._unanswered = 0

    async def once(self, blank: A, fill: Callable[[A], Awaitable[None]]) -> A:
        if (done := self._journal.get(blank.key)) and not done.error:
            return done
        try:
            await fill(blank)
            self._unanswered = 0
        except TofuError as error:
            blank.error = str(error)
            if isinstance(error, RequestFailed):
                self._unanswered = 0 if error.status else self._unanswered + 1
        self._journal.add(blank)
        # Stop before all that is left is recorded as failed.
        if self._unanswered >= MAX_UNANSWERED:
            raise TofuError(f"the server stopped answering ({blank.error}); run again to resume")
        return blank
