"""Asks a server how it was launched, and checks that it is what it was said to be."""

import aiohttp
import msgspec

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed
from sgl_disagg_ext.tools.workload.client import ServerInfo
from sgl_disagg_ext.tools.workload.http import HttpError, NoAnswer, fetch_of_server
from sgl_disagg_ext.tools.workload.reply import RequestFailed


class Launched(ServerInfo):
    """More of `/server_info`: the flags that decide whether two servers can pair."""

    pp_size: int = 1
    attn_dp_size: int = 1
    page_size: int | None = None
    kv_cache_dtype: str | None = None
    mamba_ssm_dtype: str | None = None
    disable_hybrid_swa_memory: bool = False
    dp_size: int = 1

    @property
    def dp_ranks(self) -> int:
        return max(self.dp_size, self.attn_dp_size)

    @property
    def attention_tp(self) -> int:
        return max(1, (self.tp_size or 1) // max(1, self.attn_dp_size))


async def check_server(
    session: aiohttp.ClientSession, role: str, url: str, seconds: float
) -> tuple[Check, Launched | None]:
    """The server's flags too, if it passes."""
    name = f"{role.capitalize()} {url}"
    not_sglang = f"Give --{role} the server's own --host and --port."
    try:
        payload = await fetch_of_server(session, url, "/server_info", seconds)
        server = msgspec.structs.replace(msgspec.json.decode(payload, type=Launched), url=url)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return failed(name, "its /server_info is not SGLang's", not_sglang), None
    except HttpError as error:
        fix = "Pass the server's key with --api-key." if error.status in (401, 403) else not_sglang
        return failed(name, f"/server_info: {error}", fix), None
    except NoAnswer as error:
        fix = "It is frozen, overloaded or behind a firewall. Read its log, or raise --timeout."
        return failed(name, str(error), fix), None
    except RequestFailed as error:
        fix = "Start it and wait until it is ready. From another host, it needs --host 0.0.0.0."
        return failed(name, str(error), fix), None
    if server.disaggregation_mode != role:
        fix = f"Give --{role} another URL, or restart it with --disaggregation-mode {role}."
        return failed(name, f"its --disaggregation-mode is {server.disaggregation_mode}", fix), None
    if (backend := server.disaggregation_transfer_backend) != BACKEND_NAME:
        fix = f"Restart it with --disaggregation-transfer-backend {BACKEND_NAME}."
        return failed(name, f"its transfer backend is {backend}", fix), None
    detail = f"{server.model_path}, TP {server.tp_size}, SGLang {server.version}"
    return passed(name, detail), server
