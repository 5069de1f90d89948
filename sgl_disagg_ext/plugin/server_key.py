"""The key that only one server's processes know. They inherit it from the server's launcher."""

import os

from sgl_disagg_ext.errors import ConfigError

VARIABLE = "MOONCAKE_EXT_SERVER_KEY"


def adopt(key: str) -> None:
    os.environ[VARIABLE] = key


def read() -> str:
    if VARIABLE not in os.environ:
        raise ConfigError("This process was not started by SGLang's launcher with our plugin.")
    return os.environ[VARIABLE]
