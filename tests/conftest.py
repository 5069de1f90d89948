import pytest


@pytest.fixture(scope="session")
def zygotes(tmp_path_factory):
    from tests.e2e.harness.servers import base_environment
    from tests.e2e.harness.zygote import Zygotes

    zygotes = Zygotes(base_environment(), tmp_path_factory.mktemp("zygote") / "zygote.log")
    yield zygotes
    zygotes.close()
