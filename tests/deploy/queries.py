"""The queries of the dashboard and the alerts, and the series that they select."""

import json
import re
from typing import NamedTuple

from tests.deploy.files import MONITORING, load

# Prometheus adds these, so no scrape has them.
_TARGET_LABELS = ("instance", "job")
_TARGET_METRICS = ("up",)
_GROUPINGS_AND_RANGES = re.compile(r"\bby \([^)]*\)|\[[^\]]*\]")
_NAME = re.compile(r"\b([a-zA-Z_][\w:]*)(?:\{([^}]*)\})?(\s*\()?")
_MATCHER = re.compile(r'(\w+)(=~|!~|!=|=)"([^"]*)"')


class Selector(NamedTuple):
    name: str
    matchers: tuple[tuple[str, str, str], ...]

    def select(self, samples):
        return [
            sample
            for sample in samples
            if sample.name == self.name
            and all(_holds(sample.labels.get(label, ""), *test) for label, *test in self.matchers)
        ]


def _holds(value, operator, operand):
    pattern = operand if "~" in operator else re.escape(operand)
    return bool(re.fullmatch(pattern, value)) != operator.startswith("!")


def panels():
    """Each panel's queries, by its title."""
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    return {
        panel["title"]: [target["expr"] for target in panel["targets"]]
        for panel in dashboard["panels"]
        if panel["type"] != "row"
    }


def alerts():
    groups = load(MONITORING / "alerts.yml")["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def selectors_in(query):
    found = set()
    for name, braces, call in _NAME.findall(_GROUPINGS_AND_RANGES.sub("", query)):
        if not call and name not in _TARGET_METRICS:
            matchers = [m for m in _MATCHER.findall(braces) if m[0] not in _TARGET_LABELS]
            found.add(Selector(name, tuple(matchers)))
    return found


def selectors():
    queries = [*alerts().values(), *(query for each in panels().values() for query in each)]
    return sorted(set().union(*map(selectors_in, queries)))
