"""`up` with real servers and the real router."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from sgl_disagg_ext.tools.launch.ask import ask
from sgl_disagg_ext.tools.launch.ports import free_port, is_free
from sgl_disagg_ext.tools.launch.service import loopback_session

pytestmark = [pytest.mark.e2e, pytest.mark.matrix]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLI = [sys.executable, "-m", "sgl_disagg_ext.cli"]
UP = [*CLI, "up"]
CHATS = [
    "--requests=2",
    "--turns=3",
    "--input-len=40",
    "--output-len=24",
    "--routing-key",
    "--json",
]


def test_up_serves_until_interrupted_and_leaves_nothing_running(tmp_path):
    port = free_port()
    options = ["--device", "cpu", "--port", str(port), "--json", "--reuse"]
    command = [*UP, MODEL, *options, "--log-dir", str(tmp_path), "--", "--api-key", "hunter2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = json.loads(
                "".join(iter(lambda: process.stdout.readline() or "}\n", "}\n")) + "}"
            )
            started = psutil.Process(process.pid).children(recursive=True)
            shown = [" ".join(each.cmdline()) for each in (psutil.Process(process.pid), *started)]
            unkeyed = loopback_session().get(f"{urls['prefill']}/server_info", timeout=60)
            router = urls["endpoint"].removesuffix("/v1")
            reply = ask(
                "What is the capital of France?",
                model=MODEL,
                router_url=router,
                prefill_url=urls["prefill"],
                api_key="hunter2",
            )
            chats = subprocess.run(
                [*CLI, "loadtest", router, "--prefill", urls["prefill"], *CHATS],
                env=os.environ | {"SGL_DISAGG_API_KEY": "hunter2"},
                capture_output=True,
                text=True,
            )
        finally:
            process.send_signal(signal.SIGTERM)
    logs = [path.read_text() for path in tmp_path.glob("*.log")]
    assert [text[:200] for text in shown + logs if "hunter2" in text] == []
    assert unkeyed.status_code == 401
    assert "Paris" in reply.answer
    assert reply.transfer_bytes > 0
    assert chats.returncode == 0, chats.stderr
    assert json.loads(chats.stdout)["steps"][0]["prefill_tokens"]["pulled"] == 2 * 2 * 24
    assert process.returncode == 0
    assert is_free(port)
    _, left = psutil.wait_procs(started, timeout=5)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
