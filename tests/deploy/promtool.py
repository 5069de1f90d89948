"""Evaluates queries and alert rules with Prometheus's own engine."""

import yaml

from tests.deploy.files import MONITORING, run


def assert_evaluates(directory, series, query, minute, expected):
    """`series` has a sample a minute, in promtool's notation. `expected` is values by labels."""
    samples = [{"labels": labels, "value": value} for labels, value in expected.items()]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}],
    }
    path = directory / "test.yml"
    path.write_text(yaml.dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [test]}))
    run("promtool", "test", "rules", path)
