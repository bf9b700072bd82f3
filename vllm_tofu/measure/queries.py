"""One thing to ask a model, whichever kind of input it came from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from vllm_tofu.measure.expected import Expected
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.responses import as_chat


@dataclass(frozen=True, eq=False)
class Query(ABC):
    """It holds no pixels: they are read for each body."""

    id: str
    task: str
    text: str
    """The question, or a conversation's last words from the user."""
    expected: Expected
    images: int
    """How many images and videos it has."""

    @abstractmethod
    def body(self) -> Json:
        """A new copy of the chat or Responses body, with no model, streaming or sampling."""

    @abstractmethod
    def identity(self) -> object:
        """JSON that changes whenever the request does. Stored replies are found by it."""

    def chat(self) -> Json:
        """`messages`, and such fields as `tools`, in the form of a chat request."""
        return as_chat(self.body())
