"""Queries from an OpenAI batch file, or a log of chat or Responses requests."""

import hashlib
import json
import os
import tempfile
import weakref
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.measure.attachments import attachments, parts_of, turns_of
from vllm_tofu.measure.expected import Expected
from vllm_tofu.measure.jsonl import Json, blaming, parse_json, read_objects
from vllm_tofu.measure.queries import Query
from vllm_tofu.measure.sampling import Sampler
from vllm_tofu.measure.terminal import notify
from vllm_tofu.measure.workers import progress_bar

_WRAPPERS = ("body", "request", "request_body")
_OURS = ("custom_id", "task", "answer", "scoring")
_REPLACED = {
    *("model", "stream", "stream_options", "background", "store", "request_id", "cache_salt"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "use_beam_search", "min_tokens"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "echo"),
}


class Spool:
    """Keeps the chosen bodies in a nameless temporary file, and so out of memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, data: bytes) -> range:
        start = self._file.tell()
        self._file.write(data)
        self._file.flush()
        return range(start, start + len(data))

    def read(self, span: range) -> bytes:
        return os.pread(self._file.fileno(), len(span), span.start)


@dataclass(frozen=True, eq=False)
class LoggedQuery(Query):
    line: int
    spool: Spool
    span: range
    body_digest: str

    def body(self) -> Json:
        return json.loads(self.spool.read(self.span))

    def identity(self) -> object:
        return [self.id, self.body_digest]


def holds_request(record: Json) -> bool:
    return any(key in record for key in (*_WRAPPERS, "messages", "input"))


def load_traffic(path: Path, per_task: int | None) -> list[LoggedQuery]:
    spool, passed_over = Spool(), Counter[str]()
    sampler: Sampler[LoggedQuery] = Sampler(per_task)
    with progress_bar() as bar:
        for number, record in bar.track(read_objects(path), description="Reading lines"):
            with blaming(f"{path}:{number}"):
                body = _body_of(record)
                if reason := _reason_to_pass_over(body):
                    passed_over[reason] += 1
                    continue
                ours = {key.lower(): value for key, value in record.items() if value is not None}
                expected = Expected(answer=ours.get("answer"), scoring=ours.get("scoring", ""))
            name = _text(ours.get("custom_id", f"line-{number}"))
            task = _text(ours.get("task", "default"))
            if sampler.wants(name, task):
                data = json.dumps(_replayable(body)).encode()
                described = name, task, _last_words(body), expected, len(attachments(body))
                stored = spool, spool.write(data), hashlib.sha256(data).hexdigest()
                sampler.add(LoggedQuery(*described, number, *stored))
    counts = "; ".join(f"{count:,} {reason}" for reason, count in passed_over.items())
    if not (queries := sampler.chosen()):
        raise TofuError(f"{path}: no request to send; its lines: {counts}")
    if counts:
        notify(f"{path}: lines passed over: {counts}")
    _refuse_repeated_ids(queries, path)
    return queries


def _body_of(record: Json) -> Json:
    if "messages" in record or "input" in record:
        return {key: value for key, value in record.items() if key.lower() not in _OURS}
    inner = next((record[key] for key in _WRAPPERS if record.get(key)), None)
    if isinstance(inner, str) and inner.lstrip().startswith("{"):
        inner = parse_json(inner)
    return _body_of(inner) if isinstance(inner, dict) else {}


def _reason_to_pass_over(body: Json) -> str | None:
    if not body:
        return "with no chat or Responses request"
    if not (found := attachments(body)):
        return "with no image or video"
    if body.get("previous_response_id") or not all(each.url for each in found):
        return "that refer to a stored response or file"
    return None


def _replayable(body: Json) -> Json:
    def without_tofu(fields: Json) -> Json:
        return {key: value for key, value in fields.items() if key.partition("_")[0] != "tofu"}

    # A client's log may spell out every default as null, and keep `extra_body` unmerged.
    if isinstance(body.get("extra_body"), dict):
        body = body | body["extra_body"] | {"extra_body": None}
    body = {k: v for k, v in without_tofu(body).items() if k not in _REPLACED and v is not None}
    if isinstance(body.get("vllm_xargs"), dict):
        body["vllm_xargs"] = without_tofu(body["vllm_xargs"])
    if body.get("system") and "messages" in body:  # vLLM would ignore the key.
        body["messages"] = [{"role": "system", "content": body.pop("system")}, *body["messages"]]
    return body


def _last_words(body: Json) -> str:
    for turn in reversed(turns_of(body)):
        texts = [_text(part["text"]) for part in parts_of(turn) if part.get("text")]
        if texts and turn.get("role") == "user":
            return "\n".join(texts)
    return ""


def _text(value: object) -> str:
    """A log that cut a string can hold half of an emoji, which no file can store."""
    return str(value).encode(errors="replace").decode()


def _refuse_repeated_ids(queries: list[LoggedQuery], path: Path) -> None:
    lines: dict[str, int] = {}
    for query in queries:
        if lines.setdefault(query.id, query.line) != query.line:
            raise TofuError(f"{path}:{query.line}: the custom_id {query.id!r:.80} is used twice")
