"""What the server tells Prometheus. The first two have Serving's names, so that a dashboard can move with it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from tfagents_lite.serving.protocol import RequestError
from tfagents_lite.serving.repository import Repository

_MICROSECONDS = [10 * 1.8**power for power in range(33)]
_API = {"REST": "predict", "GRPC": "Predict"}
"""As Serving spells them."""


@dataclass
class Prediction:
    version: int | None = None
    """None for a request that reached no version."""


class Metrics:
    """No label holds a client's own words, so clients cannot make the series grow."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.registry = registry = CollectorRegistry()
        # A gauge that only rises, since the library would end a counter's name with "_total".
        self._count = Gauge(
            ":tensorflow:serving:request_count", "Predict requests.", ["model_name", "status"], registry=registry
        )
        self._latency = Histogram(
            ":tensorflow:serving:request_latency",
            "Microseconds taken by the predict requests that were answered.",
            ["model_name", "API", "entrypoint"],
            buckets=_MICROSECONDS,
            registry=registry,
        )
        self._by_version = Counter(
            "tfagents_lite_requests",
            "Predict requests, by the version that took them.",
            ["model_name", "version", "status"],
            registry=registry,
        )
        self._count.labels(repository.name, "OK")
        registry.register(self)
        ProcessCollector(registry=registry)

    @contextmanager
    def predicting(self, entrypoint: str) -> Iterator[Prediction]:
        prediction, name, started = Prediction(), self._repository.name, time.perf_counter()
        status = "INTERNAL"
        try:
            yield prediction
            status = "OK"
            self._latency.labels(name, _API[entrypoint], entrypoint).observe((time.perf_counter() - started) * 1e6)
        except RequestError as error:
            status = error.grpc_status
            raise
        finally:
            self._count.labels(name, status).inc()
            if prediction.version is not None:
                self._by_version.labels(name, prediction.version, status).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The registry calls this for each page."""
        repository = self._repository
        family = GaugeMetricFamily(
            "tfagents_lite_version_available",
            "1 for a version that is served, and 0 for one that failed to load.",
            labels=["model_name", "version"],
        )
        broken = {number: 0 for number, error in repository.ended.items() if error}
        for number, available in (broken | dict.fromkeys(repository.served, 1)).items():
            family.add_metric([repository.name, str(number)], available)
        yield family
