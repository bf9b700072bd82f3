"""Divergence through the server's API: stock writes an answer, and each setting reads it.

Settings are compared with stock's own reading, and not with its writing. Both sides then have the
same tokens, even where the chat template or the tokenizer does not give back those written.
"""

from dataclasses import dataclass

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.client import CHAT, Client, expecting
from vllm_tofu.measure.divergence import Likeliest, Steps, divergence
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.replay import with_length

LIKELIEST = 20
"""The most that vLLM gives, unless it has a higher `--max-logprobs`."""
# vLLM withholds log-probabilities along with hidden reasoning.
WITH_LOGPROBS = {
    "logprobs": True,
    "top_logprobs": LIKELIEST,
    "return_tokens_as_token_ids": True,
    "include_reasoning": True,
}
_GRAMMARS = ("response_format", "structured_outputs")


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    """An answer without its last token, which is end-of-text unless it was cut off."""
    likeliest: list[Likeliest]
    """Before each of those tokens, and before the last."""


@dataclass(frozen=True)
class StockAnswer:
    text: str
    """As it was generated, with the markup of any reasoning and tool calls."""
    read: Passage
    noise: float
    """Stock's divergence from itself."""

    @classmethod
    async def to(cls, client: Client, chat: Json) -> "StockAnswer":
        text, written, read = await written_and_read(client, chat)
        # Writing rounds differently from reading, as a shorter prompt does, so it shows the noise
        # best. But a grammar masks its probabilities, and other tokens cannot be compared.
        if written.tokens == read.tokens and not any(key in chat for key in (*_GRAMMARS, "tools")):
            again = written
        else:
            again = await _read(client, chat, text)
        return cls(text, read, divergence(read.likeliest, again.likeliest))

    async def divergence_of(self, client: Client, chat: Json) -> float:
        other = await _read(client, chat, self.text)
        if other.tokens != self.read.tokens:
            raise TofuError("stock and the setting split the answer into different tokens")
        return divergence(self.read.likeliest, other.likeliest)


async def written_and_read(client: Client, chat: Json) -> tuple[str, Passage, Passage]:
    written = await _write(client, chat)
    text = await client.detokenize(written.tokens)
    return text, written, await _read(client, chat, text)


async def _write(client: Client, chat: Json) -> Passage:
    response = await client.post_json(CHAT, chat | WITH_LOGPROBS)
    with expecting("a chat completion with log-probabilities"):
        return _generated(response)


async def _read(client: Client, chat: Json, text: str) -> Passage:
    # A grammar would start afresh at the one token that is generated.
    request = {key: value for key, value in chat.items() if key not in _GRAMMARS}
    request = with_length(request, 1) | WITH_LOGPROBS
    if "tools" in request:
        request["tool_choice"] = "none"
    if _visible(text):
        request |= {
            "messages": _followed_by(chat, text),
            "continue_final_message": True,
            "add_generation_prompt": False,
            "prompt_logprobs": LIKELIEST,
            "return_token_ids": True,
        }
    response = await client.post_json(CHAT, request)
    with expecting("a chat completion with the prompt's log-probabilities"):
        last = _generated(response).likeliest
        if not _visible(text):
            return Passage([], last)
        tokens, positions = response["prompt_token_ids"], response["prompt_logprobs"]
        start = _start_of(text, tokens, positions)
        likeliest: list[Likeliest] = [
            {int(token): entry["logprob"] for token, entry in position.items()}
            for position in positions[start:]
        ]
        return Passage(tokens[start:], likeliest + last)


def _followed_by(chat: Json, text: str) -> list[Json]:
    *earlier, last = chat["messages"]
    if not chat.get("continue_final_message"):
        # The template supplies any space before a message, which the model had to write.
        return [*earlier, last, {"role": "assistant", "content": text.lstrip()}]
    begun = last["content"]
    begun = begun if isinstance(begun, str) else "".join(part["text"] for part in begun)
    return [*earlier, last | {"content": begun + text}]


def _visible(text: str) -> int:
    """Templates and tokenizers add and drop white space, and a token may be half a character."""
    return sum(not char.isspace() and char != "\ufffd" for char in text)


def _start_of(text: str, tokens: list[int], positions: list[Json]) -> int:
    """Where `text` starts in a prompt that ends with it."""
    start, remaining = len(tokens), _visible(text)

    def piece(index: int) -> str:
        return positions[index][str(tokens[index])]["decoded_token"]

    # The first bytes of a character decode to nothing.
    while remaining > 0 or piece(start - 1) == "":
        start -= 1
        remaining -= _visible(piece(start))
    return start


def _generated(response: Json) -> Passage:
    steps = steps_in(response)
    return Passage([token for token, _ in steps[:-1]], [likeliest for _, likeliest in steps])


def steps_in(response: Json) -> Steps:
    def token_of(entry: Json) -> int:
        return int(entry["token"].removeprefix("token_id:"))

    first, *rest = response["choices"][0]["logprobs"]["content"]
    return [
        (token_of(step), {token_of(top): top["logprob"] for top in step["top_logprobs"]})
        for step in (first, *rest)
    ]
