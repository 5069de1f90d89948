"""The bootstrap service's own metrics, read from the registry at each scrape."""

from collections import Counter
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from sgl_disagg_ext.bootstrap.registry import Registry


def render_metrics(registry: Registry, served: Mapping[str, int]) -> bytes:
    # Inside a prefill server, importing this any earlier would break SGLang's multiprocess mode.
    from prometheus_client import core, generate_latest

    instances = registry.status()
    wholeness, states = Counter(whole=0, partial=0), Counter(live=0, stale=0, missing=0)
    wholeness.update("whole" if instance.whole else "partial" for instance in instances)
    states.update(rank.state for instance in instances for rank in instance.ranks)
    families = [
        _family(core.GaugeMetricFamily, "instances", "Prefill servers.", "state", wholeness),
        _family(core.GaugeMetricFamily, "ranks", "Prefill ranks.", "state", states),
        _family(core.CounterMetricFamily, "requests", "Requests served.", "route", served),
    ]
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _family(kind: Any, name: str, text: str, label: str, counts: Mapping[str, int]) -> Any:
    family = kind(f"sgl_disagg_bootstrap_{name}", text, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
