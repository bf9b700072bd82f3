"""What the front end, the engine core and the workers say to each other on the first trip."""

import time
from dataclasses import dataclass, field
from http import HTTPStatus

from vllm_tofu.errors import Refusal
from vllm_tofu.models.generic import Traits
from vllm_tofu.models.item import Item
from vllm_tofu.rows import Reduced
from vllm_tofu.rule import Rule

SHUTTING_DOWN = "the server is shutting down"


@dataclass(frozen=True)
class Job:
    """One series of images to encode and reduce. Requests that need the same one share it."""

    key: str
    rule: Rule
    sizes: tuple[int, ...]
    """Each image's tokens."""


@dataclass
class Piece:
    """One image of a job. Each travels alone, so that no message holds a process up for long."""

    job: Job
    index: int
    item: Item

    @property
    def place(self) -> tuple[str, int]:
        return self.job.key, self.index


@dataclass(frozen=True)
class Ticket:
    """A request's place in the core's queue, which lasts until the scheduler has its prompt."""

    name: str
    priority: int = 0
    blocking: bool = False
    """Its caller waits, and so can neither resume the scheduler nor let it catch up."""
    arrival: float = field(default_factory=time.time)

    @property
    def rank(self) -> tuple[int, float]:
        """As vLLM's scheduler orders requests."""
        return self.priority, self.arrival


@dataclass(frozen=True)
class Failure:
    message: str
    status: int = HTTPStatus.INTERNAL_SERVER_ERROR.value
    field: str | None = None

    def as_error(self) -> Refusal:
        return Refusal(self.message, self.status, self.field)


@dataclass
class Result:
    """The answer to a piece: an image or a failure."""

    image: Reduced | None = None
    failure: Failure | None = None
    epoch: int = 0
    """How often the engine's caches had been reset when this was made."""
    queue_seconds: float = 0
    encode_seconds: float = 0
    fuse_seconds: float = 0


@dataclass
class Step:
    """The workers' share of the time between two of vLLM's steps."""

    pieces: list[Piece]
    """To encode."""
    forget: list[str] = field(default_factory=list)
    """The keys of jobs that were begun, and are no longer wanted."""


@dataclass
class StepReport:
    results: dict[tuple[str, int], Result] = field(default_factory=dict)
    """By job key and index, for this step's pieces and for earlier ones."""
    failure: Failure | None = None
    """Why the step's pieces could not be encoded."""


@dataclass(frozen=True)
class KvLayers:
    """The layers that cache equally many of a prompt's last tokens."""

    token_bytes: int
    reach: int | None
    """`None` is all."""

    def bytes_for(self, tokens: int) -> int:
        return self.token_bytes * min(tokens, self.reach or tokens)


@dataclass(frozen=True)
class Status:
    """What a front end must know of its engine, and can learn only once the weights are loaded."""

    profile: str | None
    """The profile in force, as JSON."""
    weights: str | None
    """Their fingerprint."""
    max_series_tokens: int
    kv_layers: tuple[KvLayers, ...] = ()
    traits: Traits | None = None
    """Of a model that has no entry."""
    epoch: int = 0
