"""Installs an SGLang plugin for the servers that start in one folder."""

import shutil
from pathlib import Path


def install_plugin(source, folder):
    """`source` is a Python file with a function `register`."""
    shutil.copy(source, folder)
    (info := folder / f"{source.stem}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {source.stem}\nVersion: 1\n")
    entry = f"{source.stem} = {source.stem}:register"
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry}\n")


def impatient_release(folder, always=False):
    install_plugin(Path(__file__).parents[1] / "impatient_plugin.py", folder)
    return {"cwd": folder, "env": {"IMPATIENT_ALWAYS": "1" if always else ""}}


def slowed(folder, place, seconds):
    install_plugin(Path(__file__).parents[1] / "slowing_plugin.py", folder)
    return {"cwd": folder, "env": {"SLOW_PLACE": place, "SLOW_SECONDS": seconds}}


def deferring_publish(folder):
    """The options of a decode server that names its pages when it would on CUDA."""
    install_plugin(Path(__file__).parents[1] / "deferring_plugin.py", folder)
    return {"cwd": folder, "env": {"SGLANG_ENABLE_WAR_BARRIER": 1}}


class PullDelay:
    """`folder` must be the working directory of the decode servers, and of no prefill."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        install_plugin(Path(__file__).parents[1] / "pull_delaying_plugin.py", folder)
        self.folder = folder
        self.set(0)

    def set(self, seconds):
        (self.folder / "pull-delay").write_text(str(seconds))
