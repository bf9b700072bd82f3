"""Makes a query's body into a greedy request under one setting, which no cache can answer."""

from vllm_tofu.measure.attachments import attachments
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.responses import is_responses
from vllm_tofu.measure.setting import PRESET, Setting, as_xargs

_LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def prepared(body: Json, model: str, setting: Setting, nonce: str) -> Json:
    """Uses up `body`. Only requests with the same `nonce` share what the server has cached."""
    for attachment in attachments(body):
        attachment.make_new(nonce)
    body |= {"model": str(setting.get(PRESET, model)), "temperature": 0, "cache_salt": nonce}
    if xargs := as_xargs(setting):
        body["vllm_xargs"] = (body.get("vllm_xargs") or {}) | xargs
    return body | {"store": False} if is_responses(body) else body


def with_length(body: Json, max_tokens: int) -> Json:
    key = "max_output_tokens" if is_responses(body) else "max_tokens"
    return {k: v for k, v in body.items() if k not in _LIMIT_KEYS} | {key: max_tokens}


def at_most(body: Json, max_tokens: int) -> Json:
    """A request's own limit stays if it is lower."""
    own = [body[key] for key in _LIMIT_KEYS if isinstance(body.get(key), int) and body[key] > 0]
    return with_length(body, min([max_tokens, *own]))
