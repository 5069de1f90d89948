"""The bootstrap service's own metrics, computed when they are scraped."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from sgl_disagg_ext.bootstrap.registry import Registry


def render_metrics(registry: Registry, served: Mapping[str, int]) -> bytes:
    # Inside a prefill server, importing this any earlier would break SGLang's multiprocess mode.
    from prometheus_client import core, generate_latest
    from prometheus_client.registry import Collector

    instances = registry.status()
    wholeness = Counter("whole" if instance.whole else "partial" for instance in instances)
    states = Counter(str(rank.state) for instance in instances for rank in instance.ranks)
    gauge, counter = core.GaugeMetricFamily, core.CounterMetricFamily
    families: list[tuple[Any, str, str, str, Mapping[str, int]]] = [
        (gauge, "instances", "Prefill servers.", "state", {"whole": 0, "partial": 0, **wholeness}),
        (
            gauge,
            "ranks",
            "Prefill ranks.",
            "state",
            {"live": 0, "stale": 0, "missing": 0, **states},
        ),
        (counter, "requests", "Requests served.", "route", served),
    ]

    class Snapshot(Collector):
        def collect(self) -> Iterator[Any]:
            for kind, name, text, label, values in families:
                family = kind(f"sgl_disagg_bootstrap_{name}", text, labels=[label])
                for value, count in values.items():
                    family.add_metric([value], count)
                yield family

    return generate_latest(Snapshot())
