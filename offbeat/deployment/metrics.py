"""A server's figures, for Prometheus."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "offbeat", "registry": self._registry}
        self.requests = Counter("requests", "Requests to /act.", ["status"], **own)
        self.seconds = Histogram("request_seconds", "Time to an answer.", buckets=_SECONDS, **own)
        self.decisions = Counter("decisions", "Actions that were given.", **own)
        self.unknown = Counter("unknown_categories", "Words that training never saw.", **own)
        self.model = Gauge("model", "1 for the version that is served.", ["version"], **own)
        self.changes = Counter("model_changes", "New champions that were taken.", **own)
        self.is_stale = Gauge("model_stale", "1 while the alias cannot be followed.", **own)
        self.is_logging = Gauge("log_healthy", "0 while decisions cannot be logged.", **own)
        self.is_logging.set(1)

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


class _Replicas:
    def __init__(self, figures: Mapping[str, Sequence[Metric]]) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        for alike in zip(*self._figures.values(), strict=True):
            merged = Metric(alike[0].name, alike[0].documentation, alike[0].type)
            for replica, family in zip(self._figures, alike, strict=True):
                own = {"replica": replica} if replica else {}
                merged.samples += [s._replace(labels=s.labels | own) for s in family.samples]
            yield merged


def exposition(figures: Mapping[str, Sequence[Metric]]) -> bytes:
    """`figures` are by the names of the replicas, of which a lone one needs none."""
    return generate_latest(_Replicas(figures))
