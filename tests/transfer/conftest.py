import os
from unittest import mock

import pytest

from tests.transfer.ranks import Ranks
from tests.transfer.remote import Remotes


@pytest.fixture(autouse=True)
def own_environment():
    """Starting an engine sets Mooncake's variables."""
    with mock.patch.dict(os.environ, SGLANG_HOST_IP="127.0.0.1", UCX_TLS="tcp"):
        yield


@pytest.fixture
def ranks():
    ranks = Ranks()
    yield ranks
    ranks.close()


@pytest.fixture
def remotes():
    remotes = Remotes()
    yield remotes
    remotes.close()
