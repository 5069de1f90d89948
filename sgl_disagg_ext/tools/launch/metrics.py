"""Reads a server's Prometheus metrics."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sgl_disagg_ext.tools.launch.service import loopback_session


@dataclass(frozen=True)
class Metrics:
    samples: list[Sample]

    @classmethod
    def parse(cls, text: str) -> "Metrics":
        return cls([s for family in text_string_to_metric_families(text) for s in family.samples])

    @classmethod
    def scrape(cls, server_url: str) -> "Metrics":
        with loopback_session() as session:
            response = session.get(f"{server_url}/metrics", timeout=60)
        response.raise_for_status()
        return cls.parse(response.text)

    def total(self, name: str, /, **labels: str) -> float:
        """The sum of the samples with this name and these labels. Zero when there is none."""
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
