"""The requests that one API server has let in, and that vLLM's own limits cannot see yet."""

from dataclasses import dataclass, field
from http import HTTPStatus

from vllm_tofu.errors import Refusal
from vllm_tofu.settings import Config


@dataclass(eq=False)
class Place:
    """One prompt's, from before its first trip until the scheduler has it."""

    sequences: int
    tokens: int
    nbytes: int


@dataclass
class WaitingRoom:
    config: Config
    places: set[Place] = field(default_factory=set)
    sequences: int = 0
    tokens: int = 0
    nbytes: int = 0

    def check(self, place: Place, own: int = 0) -> None:
        """`own` places are its request's. One request always gets in, within its own limits."""
        others, gigabytes = len(self.places) - own, (self.nbytes + place.nbytes) / 2**30
        if others >= self.config.max_waiting:
            full = f"{self.config.max_waiting} requests already wait for the encoder (max_waiting)"
        elif others and gigabytes > self.config.max_waiting_gb:
            full = f"{gigabytes:.3g} GiB of images would wait for the encoder (max_waiting_gb)"
        else:
            return
        raise Refusal(f"{full}: try again shortly", HTTPStatus.TOO_MANY_REQUESTS)

    def enter(self, place: Place) -> None:
        self.places.add(place)
        self._count(place, +1)

    def leave(self, place: Place) -> None:
        self.places.remove(place)
        self._count(place, -1)

    def resize(self, place: Place, nbytes: int) -> None:
        self.nbytes += nbytes - place.nbytes
        place.nbytes = nbytes

    def _count(self, place: Place, sign: int) -> None:
        self.sequences += sign * place.sequences
        self.tokens += sign * place.tokens
        self.nbytes += sign * place.nbytes
