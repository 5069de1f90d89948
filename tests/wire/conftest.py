from tests.transfer.conftest import own_environment, ranks, remotes  # noqa: F401
