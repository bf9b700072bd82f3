"""The plugin's series on vLLM's own `/metrics`."""

from collections.abc import Iterable
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Literal

from prometheus_client import Counter, Gauge, Histogram

from vllm_tofu.frontend.report import Report

OUTCOMES = ("fused", "off", "invalid", "overloaded", "failed", "cancelled")
AUDIT_OUTCOMES = ("same", "different", "dropped")
_DIVERGENCES = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1)
_LENGTHS = tuple(2**power for power in range(15))
_SHARES = tuple(step / 10 for step in range(1, 11))
_TAUS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.94, 0.96, 0.98, 0.99, 0.999, 1)
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


# Each is made on first use, when vLLM has chosen between one process and several, and only once.
@cache
def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"tofu_{name}", meaning, ["model_name", "preset", *labels])


@cache
def _histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"tofu_{name}", meaning, ["model_name", "preset"], buckets=buckets)


@cache
def _gauge(name: str, meaning: str, mode: Literal["livesum", "livemax"], *labels: str) -> Gauge:
    return Gauge(f"tofu_{name}", meaning, ["model_name", *labels], multiprocess_mode=mode)


class PresetMetrics:
    """The series of one preset, or of the requests that have none."""

    def __init__(self, labels: tuple[str, str]) -> None:
        def counter(name: str, meaning: str) -> Counter:
            return _counter(name, meaning).labels(*labels)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return _histogram(name, meaning, buckets).labels(*labels)

        self._tokens_in = counter("visual_tokens_in", "Visual tokens that stock would have.")
        self._encoded = counter("visual_tokens_encoded", "Those that were chosen for encoding.")
        self._work = counter("encoder_work_tokens", "The encoder's work, in tokens of stock's.")
        self._tokens_out = counter("visual_tokens_out", "Visual tokens after fusion.")
        self._off = counter("visual_tokens_off", "Those of requests that took vLLM's own path.")
        self._kv_saved = counter("kv_bytes_saved", "KV cache that merged tokens would have taken.")
        self._hits = counter("cache_hits", "Images served from the cache of fused images.")
        self._misses = counter("cache_misses", "Images that were not in that cache.")
        self._kept = histogram("kept_share", "The share of an image's tokens that stayed.", _SHARES)
        self._tau = histogram("tau", "The threshold used for an image.", _TAUS)
        self._queue = histogram("queue_seconds", "A request's wait for the encoder.", _SECONDS)
        self._encode = histogram("encode_seconds", "A request's time in the encoder.", _SECONDS)
        self._fuse = histogram("fuse_seconds", "A request's time in fusion.", _SECONDS)
        self._first_token = histogram("first_token_seconds", "From a request's arrival.", _SECONDS)
        self._whole = histogram("request_seconds", "From arrival to the last token.", _SECONDS)
        self._length = histogram("answer_tokens", "The length of an answer.", _LENGTHS)
        self.audit_divergence = histogram(
            "audit_divergence", "From stock, by request.", _DIVERGENCES
        )
        audits = _counter("audit_requests", "Requests drawn for the audit, by outcome.", "outcome")
        self._audits = {outcome: audits.labels(*labels, outcome) for outcome in AUDIT_OUTCOMES}
        requests = _counter("requests", "Requests with images, by outcome.", "outcome")
        self._requests = {outcome: requests.labels(*labels, outcome) for outcome in OUTCOMES}
        waiting = _gauge(
            "requests_waiting", "Requests that wait for the encoder.", "livesum", "preset"
        )
        self.waiting = waiting.labels(*labels)

    def count(self, outcome: str) -> None:
        self._requests[outcome].inc()

    def count_audit(self, outcome: str) -> None:
        self._audits[outcome].inc()

    def record_answer(self, first_token_seconds: float, seconds: float, tokens: int) -> None:
        self._first_token.observe(first_token_seconds)
        self._whole.observe(seconds)
        self._length.observe(tokens)

    def record(self, report: Report) -> None:
        self.count("off" if report.rule == "off" else "fused")
        self._tokens_in.inc(report.tokens_in)
        self._encoded.inc(report.tokens_encoded)
        self._work.inc(report.encoder_work * report.tokens_in)
        self._tokens_out.inc(report.tokens_out)
        self._kv_saved.inc(report.kv_bytes_saved)
        if report.rule == "off":
            self._off.inc(report.tokens_in)
            return
        for image in report.images:
            (self._hits if image.cached else self._misses).inc()
            self._kept.observe(image.tokens_out / image.tokens_in)
            if image.tau is not None:
                self._tau.observe(image.tau)
        if not all(image.cached for image in report.images):
            self._queue.observe(report.queue_seconds)
            self._encode.observe(report.encode_seconds)
            self._fuse.observe(report.fuse_seconds)


class Metrics:
    def __init__(self, model_name: str, presets: Iterable[str], default_rule: str) -> None:
        self._by_preset = {preset: PresetMetrics((model_name, preset)) for preset in ("", *presets)}
        size = _gauge("cache_bytes", "The size of the cache of fused images.", "livesum")
        self.cache_bytes = size.labels(model_name)
        info = _gauge("info", "Always 1.", "livemax", "version", "rule")
        info.labels(model_name, version("vllm-tofu"), default_rule).set(1)

    def of(self, model: str | None) -> PresetMetrics:
        """A name that is no preset's never becomes a label."""
        return self._by_preset.get(model or "", self._by_preset[""])


def outcome_of_status(status: int) -> str:
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return "overloaded"
    return "invalid" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "failed"
