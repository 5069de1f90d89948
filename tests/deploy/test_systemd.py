import re
import shlex
import subprocess
import sys

import pytest

from tests.deploy.files import SERVER_UNIT, UNIT, run


@pytest.mark.parametrize("unit", [UNIT, SERVER_UNIT], ids=["daemon", "server"])
def test_systemd_has_nothing_to_say_about_the_unit(tmp_path, unit):
    # It wants the program to exist, and only warns of a misspelt key.
    copy = tmp_path / unit.name.replace("@", "@a")
    copy.write_text(unit.read_text().replace("/opt/sgl-disagg/", f"{sys.prefix}/"))

    said = run("systemd-analyze", "verify", copy)

    assert [line for line in said.splitlines() if copy.name in line] == []


@pytest.mark.parametrize("token", [None, "", "s3cret"])
def test_the_unit_starts_only_with_a_token(token):
    line = re.search(r"^ExecStartPre=(.*)", UNIT.read_text(), re.M)[1]
    environment = {} if token is None else {"SGL_DISAGG_TOKEN": token}

    guard = subprocess.run(shlex.split(line.replace("$$", "$")), env=environment)

    assert (guard.returncode == 0) == bool(token)
