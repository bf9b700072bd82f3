"""The one attribute that the plugin puts on vLLM's objects.

A process has one state object for each engine: `FrontEnd`, `CoreState` or `WorkerState`. Patches
outlive the engine that asked for them, and a later engine may not want the plugin, so a wrapper
that finds no state does what the original does.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

ATTRIBUTE = "tofu"
_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class State(Generic[_Kind]):
    kind: type[_Kind]

    def set(self, owner: object, state: _Kind) -> None:
        vars(owner)[ATTRIBUTE] = state

    def get(self, owner: object) -> _Kind | None:
        state = vars(owner).get(ATTRIBUTE)
        return state if isinstance(state, self.kind) else None

    def of(self, owner: object) -> _Kind:
        state = self.get(owner)
        assert state is not None, "the plugin is not switched on"
        return state
