"""What the machine checks look at, gathered in one place."""

import os
import resource
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sgl_disagg_ext.tools.launch.host import gpu_count


@dataclass(frozen=True, kw_only=True)
class Host:
    environ: Mapping[str, str]
    gpus: int
    # Where /sys, /proc and /dev are.
    root: Path
    # SGLang raises its own soft limit on files, so the hard one counts. None is unlimited.
    max_open_files: int | None
    max_locked_bytes: int | None

    @classmethod
    def current(cls) -> "Host":
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        return cls(
            environ=os.environ,
            gpus=gpu_count(),
            root=Path("/"),
            max_open_files=None if files == resource.RLIM_INFINITY else files,
            max_locked_bytes=None if locked == resource.RLIM_INFINITY else locked,
        )

    def read(self, path: str | Path) -> str:
        """Empty if there is no such file."""
        try:
            return (self.root / path).read_text().strip()
        except OSError:
            return ""
