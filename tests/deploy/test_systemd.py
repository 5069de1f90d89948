import re
import shlex
import subprocess
import sys

import pytest

from tests.deploy.files import UNIT, run


def test_systemd_has_nothing_to_say_about_the_unit(tmp_path):
    # It wants the program to exist, and only warns of a misspelt key.
    copy = tmp_path / UNIT.name
    copy.write_text(UNIT.read_text().replace("/opt/sgl-disagg/", f"{sys.prefix}/"))

    said = run("systemd-analyze", "verify", copy)

    assert [line for line in said.splitlines() if UNIT.name in line] == []


@pytest.mark.parametrize("token", [None, "", "s3cret"])
def test_the_unit_starts_only_with_a_token(token):
    line = re.search(r"^ExecStartPre=(.*)", UNIT.read_text(), re.M)[1]
    environment = {} if token is None else {"SGL_DISAGG_TOKEN": token}

    guard = subprocess.run(shlex.split(line.replace("$$", "$")), env=environment)

    assert (guard.returncode == 0) == bool(token)
