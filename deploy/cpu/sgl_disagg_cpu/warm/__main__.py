"""`python -m sgl_disagg_cpu.warm -m sglang.launch_server ...` imports SGLang once, not per rank."""

import sys

from sgl_disagg_cpu.warm.fork_server import run_with_fork_server
from sgl_disagg_cpu.warm.preload import preload

run_with_fork_server(sys.argv[1:], preload())
