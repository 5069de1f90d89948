"""The code of an earlier release, from this clone's history, for running beside today's."""

import subprocess
from pathlib import Path

from sgl_disagg_ext.errors import DisaggError

# Release 0.1.0.
FIRST_RELEASE = "9283264"

_REPOSITORY = Path(__file__).parents[1]


def rig_checkout(folder: Path, commit: str = FIRST_RELEASE) -> Path:
    """A folder in which today's rig runs the backend of `commit`."""
    export_release(folder, "sgl_disagg_ext", commit=commit)
    (folder / "bench").symlink_to(_REPOSITORY / "bench")
    return folder


def export_release(folder: Path, *paths: str, commit: str = FIRST_RELEASE) -> Path:
    """Writes `paths` as they were at `commit` into `folder`, and returns that."""
    archive = subprocess.run(
        ["git", "archive", commit, *paths], cwd=_REPOSITORY, capture_output=True
    )
    if archive.returncode:
        raise DisaggError(
            f"Commit {commit} is not in this checkout's history ({archive.stderr.decode().strip()})"
            ". Use a full clone, or run: git fetch --unshallow"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
