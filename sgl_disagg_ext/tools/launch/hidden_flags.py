"""Keeps secrets out of a process's arguments, which every user of the host can read.

`python -m sgl_disagg_ext.tools.launch.hidden_flags -m MODULE ...` runs that module with more flags,
which it takes from the environment.
"""

import json
import os
import re
import runpy
import sys
from collections.abc import Sequence

SECRET_FLAGS = ("--api-key", "--admin-api-key", "--router-key", "--ssl-keyfile-password")
_VARIABLE = "MOONCAKE_EXT_HIDDEN_FLAGS"
# The value of such a flag, of our token in a launch line, or the password in a URL.
_SECRET = re.compile(rf"((?:{'|'.join(SECRET_FLAGS)})[= ]+|SGL_DISAGG_TOKEN=)\S+|(//)[^/\s]*(?=@)")


def hide_secrets(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """`command` is Python and `-m`. Returns the command to run, and the variables to give it."""
    shown: list[str] = []
    hidden: list[str] = []
    for word in command:
        is_value = hidden and hidden[-1] in SECRET_FLAGS
        (hidden if is_value or word.partition("=")[0] in SECRET_FLAGS else shown).append(word)
    if not hidden:
        return shown, {}
    return [shown[0], "-m", __name__, *shown[1:]], {_VARIABLE: json.dumps(hidden)}


def hide_own_secrets() -> None:
    """Takes them out of what `ps` shows of this process."""
    line = " ".join(sys.argv)
    if _SECRET.search(line):
        from setproctitle import setproctitle

        setproctitle(_SECRET.sub(r"\1\2...", line))


if __name__ == "__main__":
    _, _, module, *arguments = sys.argv
    sys.argv = [module, *arguments, *json.loads(os.environ.pop(_VARIABLE))]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
