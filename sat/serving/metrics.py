"""The server's Prometheus metrics. Every label has a fixed set of values, so no request can add to it."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from sat.serving.answers import Answer
from sat.serving.scheduler import Scheduler

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/models", "/health", "/metrics")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
#: The fields of the scheduler's statistics.
_GAUGES = {
    "waiting_jobs": "Prompts in the queue",
    "running_rows": "Rows that are being generated",
    "cache_bytes": "Size of the running rows' KV caches",
    "prefix_cache_bytes": "Size of the prefix cache",
}


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self, scheduler: Scheduler) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="sat", registry=registry)
        histogram = partial(Histogram, namespace="sat", registry=registry, buckets=_SECONDS)
        self._requests = counter("requests", "Requests that have ended", ["route", "status"])
        self._seconds = histogram("request_seconds", "Time from a request's headers to its end", ["route"])
        self._first_token = histogram("first_token_seconds", "Time from a request's body to its first token", ["model"])
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts and embedded texts", ["model"])
        self._cached_tokens = counter("cached_tokens", "Prompt tokens that the prefix cache had", ["model"])
        self._completion_tokens = counter("completion_tokens", "Generated tokens", ["model"])
        for name, meaning in _GAUGES.items():
            gauge = Gauge(name, meaning, namespace="sat", registry=registry)
            gauge.set_function(partial(_statistic, scheduler, name))

    def count_request(self, path: str, status: int, seconds: float) -> None:
        if path.startswith("/v1/models/"):
            path = "/v1/models"
        route = path if path in _ROUTES else "other"
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_first_token(self, answer: Answer, seconds: float) -> None:
        self._first_token.labels(answer.model.name).observe(seconds)

    def count_tokens(self, answer: Answer) -> None:
        """Count the tokens of a request that has ended, in any way."""
        name = answer.model.name
        self._prompt_tokens.labels(name).inc(sum(job.prompt_tokens for job in answer.jobs))
        self._cached_tokens.labels(name).inc(sum(job.cached_tokens for job in answer.jobs))
        self._completion_tokens.labels(name).inc(answer.completion_tokens)

    def as_text(self) -> bytes:
        return generate_latest(self._registry)


def _statistic(scheduler: Scheduler, name: str) -> float:
    return float(getattr(scheduler.stats(), name))
