"""Fixtures for the tests that start real servers. Every test in this directory is marked e2e."""

from pathlib import Path

import pytest

from tests.e2e.harness import Cluster, Models


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.e2e)


@pytest.fixture(scope="session")
def models(zygotes, tmp_path_factory):
    # Asking for the zygotes lets SGLang's import run beside that of Transformers.
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def cluster(zygotes, tmp_path):
    with Cluster(zygotes, tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def module_cluster(zygotes, tmp_path_factory):
    """For servers that the tests of one file share."""
    with Cluster(zygotes, tmp_path_factory.mktemp("servers")) as cluster:
        yield cluster
