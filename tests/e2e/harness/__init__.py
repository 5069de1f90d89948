"""Real SGLang servers, small models and an oracle for them. docs/cpu.md shows how to use them."""

from tests.e2e.harness.client import Answer
from tests.e2e.harness.models import Model, Models
from tests.e2e.harness.oracle import assert_matches_transformers, assert_same
from tests.e2e.harness.servers import Cluster, Pair, Server

__all__ = [
    "Answer",
    "Cluster",
    "Model",
    "Models",
    "Pair",
    "Server",
    "assert_matches_transformers",
    "assert_same",
]
