"""One rank's process. Each public method is a command that the driver can send."""

import contextlib
import ctypes
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from msgspec.structs import replace
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine as shared_engine
from sglang.srt.runtime_context import SpawnRanks, get_context, get_parallel, publish

from bench.bare import metric_of
from bench.rig import staging
from bench.rig.driver import PER_LAYER
from bench.rig.nixl import tame_built_in_nixl
from bench.rig.oracle import Oracle
from bench.rig.pools import Pools
from bench.rig.shapes import Request, Shape
from bench.rig.spread import groups_for_sharding
from bench.rig.stand_in import AUX_ROW, StandIn
from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.decode.store import RetractionStore
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.plugin import manager, server_key
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.launch.ports import free_port
from sgl_disagg_ext.wire.descriptors import Descriptors
from sgl_disagg_ext.wire.mapped.host_memory import HostSharing
from sgl_disagg_ext.wire.mapped.shared_tensors import SharedTensors
from sgl_disagg_ext.wire.mapped.sharing import Export
from sgl_disagg_ext.wire.mooncake.engine import Engine
from sgl_disagg_ext.wire.mooncake.transport import TransportRequest

_STORE_BYTES = 64 << 20
_POLL_SECONDS = 0.0002
_PATIENCE_SECONDS = 600


class Rank:
    pools_class = Pools
    shared_pools: Any = SharedTensors

    def set_up(
        self,
        role: str,
        shape: Shape,
        tp_rank: int,
        tp_size: int,
        page_size: int,
        tokens: int,
        host: str,
        device: str,
        ib_device: str | None,
    ) -> None:
        logging.basicConfig(level=logging.WARNING, force=True)
        torch.set_num_threads(1)
        os.environ["SGLANG_HOST_IP"] = self._host = host
        server_key.adopt("rig")
        self._ib_device, self._gpu = ib_device, 0
        if device == "cuda":
            self._gpu = tp_rank % torch.cuda.device_count()
            torch.cuda.set_device(self._gpu)
        flags = get_context().override_server_args(
            tp_size=tp_size,
            page_size=page_size,
            chunked_prefill_size=staging.CHUNK_TOKENS,
            host=host,
            device=device,
            load_format="dummy",
            disaggregation_mode=role,
            disaggregation_ib_device=ib_device,
            **shape.flags | (shape.decode_flags if role == "decode" else shape.prefill_flags),
        )
        publish(flags.install(), role="scheduler", ranks=SpawnRanks(tp_rank, None, self._gpu))
        get_parallel().override_permanently(pp_group=None, **groups_for_sharding())
        # A draft on decode alone gets no KV, so the oracle does not hear of it.
        checked = shape if shape.draft_on_prefill else replace(shape, draft_config=None)
        shape = checked if role == "prefill" else shape
        # Every backend writes into the same pools, so they are where the mapped wire needs them.
        around = self.shared_pools if role == "decode" else contextlib.nullcontext
        self._pools = self.pools_class(shape, tp_size, page_size, tokens, device, around)
        self.oracle = Oracle(checked, self._pools, tp_rank, tp_size)
        self.scheduler = StandIn(role, self._pools, tp_rank, shape.kv_dtype)
        self._backends: dict[str, tuple[Any, Any, str]] = {}
        self._services: list[Any] = []

    def start_bootstrap(self, backend: str) -> int:
        port = free_port()
        service = get_kv_class(TransferBackend(backend), KVClassType.BOOTSTRAP_SERVER)
        self._services.append(service(host=self._host, port=port))
        return port

    def start_backend(
        self, name: str, backend: str, host: str, port: int, env: dict[str, str], checksum: bool
    ) -> None:
        """Every backend of a rank has an engine of its own, which reads `env` as it starts."""
        shadowed = {variable: os.environ[variable] for variable in env.keys() & os.environ.keys()}
        os.environ.update(env)
        get_context().override(
            "rig",
            disaggregation_transfer_backend=backend,
            disaggregation_bootstrap_port=port,
            disaggregation_enable_kv_checksum=checksum,
        )
        if backend == BACKEND_NAME:
            manager.adopt_scheduler(self.scheduler)
        elif backend == "nixl":
            tame_built_in_nixl(self._pools.device)
        else:
            shared_engine._mooncake_transfer_engine = None
            shared_engine.init_mooncake_transfer_engine(self._host, self._gpu, self._ib_device)
        built = self.scheduler.build_manager(backend)
        if PER_LAYER.keys() <= env.keys():
            # This is what SGLANG_MOONCAKE_CUSTOM_MEM_POOL turns on, without its allocator. With
            # NVLINK, the first token's metadata goes over ZeroMQ, from host memory only.
            on_gpu = self.scheduler.metadata_buffers.output_ids.is_cuda
            built.enable_custom_mem_pool = True
            built.custom_mem_pool_type = "BAREX" if on_gpu else "NVLINK"
        if self.scheduler.enable_staging and self.scheduler.role == "decode":
            staging.attach_handler(self.scheduler, built)
        kind = KVClassType.SENDER if self.scheduler.role == "prefill" else KVClassType.RECEIVER
        handle_class = get_kv_class(TransferBackend(backend), kind)
        self._backends[name] = built, handle_class, join_address(host, port)
        for variable in env:
            del os.environ[variable]
        os.environ.update(shadowed)

    def assign(self, request: Request) -> int:
        """Takes pages for the request, and returns the bytes that this rank holds of it."""
        self._request, self._at = request, self.scheduler.place(request)
        if self.scheduler.role == "prefill":
            self.oracle.fill(request, self._at)
        return self.oracle.bytes_needed(request, self._at)

    def clear(self) -> None:
        self.oracle.clear(self._request)
        self._synchronize()

    def open(self, name: str, room: int) -> None:
        """Everything before the first `send`."""
        backend, handle_class, address = self._backends[name]
        scheduler, request = self.scheduler, self._request
        scheduler.switch_to(backend)
        self._spent, self._room = 0.0, room
        first_token = scheduler.metadata_buffers.output_ids[AUX_ROW]
        if scheduler.role == "decode":
            self.clear()
            first_token.zero_()
            args, kwargs = scheduler.metadata(request)
            if hasattr(backend, "try_ensure_parallel_info"):
                _wait(lambda: backend.try_ensure_parallel_info(address))
        else:
            first_token.fill_(room)
        self._synchronize()
        scheduler.name_request(request)
        self._handle = handle = self._timed(
            handle_class, mgr=backend, bootstrap_addr=address, bootstrap_room=room
        )
        if scheduler.role == "decode":
            if scheduler.enable_staging:
                self._handle = handle = staging.StagedReceiver(handle, room, request.prefix)
            self._timed(handle.init, 0)
            self._poll_until(KVPoll.WaitingForInput)
            self._timed(handle.send_metadata, *args, **kwargs)
        else:
            self._poll_until(KVPoll.WaitingForInput)
            prefix = handle.pop_decode_prefix_len()
            self._sends = scheduler.sends(request, prefix)
            pages = -(-(request.tokens - prefix) // self._pools.page_size)
            self._timed(handle.init, pages, AUX_ROW)
            if scheduler.enable_staging:
                staging.reserve_staging(scheduler, room, request.tokens, prefix)

    def transfer(self, busy: bool = False, at: float = 0.0) -> dict[str, float]:
        """Starts `at` that time. With `busy`, decode's main thread counts between its polls."""
        time.sleep(max(0.0, at - time.monotonic()))
        began, cpu = time.monotonic(), time.thread_time()
        if self.scheduler.role == "prefill":
            for args, kwargs in self._sends:
                self._timed(self._handle.send, *args, **kwargs)
        polling = self._poll_until(KVPoll.Success, busy and self.scheduler.role == "decode")
        ended, cpu = time.monotonic(), time.thread_time() - cpu
        self._timed(self._handle.poll)
        self._handle.clear()
        return {
            "began": began,
            "ended": ended,
            "scheduler": self._spent,
            "polling": polling,
            "stopped": ended - began - cpu,
        }

    def count_for(self, seconds: float) -> None:
        """The busy loop alone."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            _count()

    def check(self, strays: bool = False) -> list[str]:
        """The buffers of a decode rank that do not hold what they should."""
        wrong = self.oracle.wrong_buffers(self._request, self._at)
        if self.scheduler.metadata_buffers.output_ids[AUX_ROW][0] != self._room:
            wrong.append("first token")
        if strays:
            wrong += self.oracle.buffers_with_strays(self._request, self._at)
        return wrong

    def retract(self) -> None:
        """Offloads the request from a decode rank, and restores it to other pages and slots."""
        node, request = self.scheduler.kv_manager.node, self._request
        store = RetractionStore(node.shard, node.addresses, node.copier, _STORE_BYTES)
        backup = store.save(self.scheduler.rows_to_offload(request))
        if backup is None:
            raise RuntimeError("the store is too small")
        self.clear()
        self._at = self.scheduler.place(replace(request, seed=request.seed + 7))
        store.restore(backup, self.scheduler.rows_to_offload(request))

    def bytes_counted(self, name: str, path: str | None = None) -> float:
        labels = {"path": path} if path else {}
        return metric_of(self._backends[name][0].node, "bytes_total", **labels)

    def describe(self, name: str) -> dict[str, str]:
        """What one of our backends really runs on."""
        backend = self._backends[name][0]
        self.scheduler.switch_to(backend)
        return {
            "transport": backend.node.wire.transport,
            "pools": self._pools.arena.memory.device.type,
            "metadata": self.scheduler.metadata_buffers.output_ids.device.type,
        }

    def staging_bytes(self, name: str) -> int:
        return int(self._backends[name][0].node.staging.region.size)

    def start_raw_engine(self, hosts: list[str]) -> tuple[str, int, int]:
        """An engine that sees all the pools as one region, and that `hosts` may reach."""
        memory = self._pools.arena.memory
        request = TransportRequest.resolve(Settings.from_env(), self._ib_device, memory.is_cuda)
        self._engine = Engine(self._host, request)
        for host in hosts:
            self._engine.ports.admit_writer(host, host)
        self._engine.register([Region(memory.data_ptr(), memory.nbytes)], writable=True)
        return self._engine.session, memory.data_ptr(), memory.nbytes

    def write_raw(self, writes: list[tuple[str, int, int, int]]) -> dict[str, float]:
        """Each write is a session, an offset into our pools, an address there and a size."""
        base, began = self._pools.arena.memory.data_ptr(), time.monotonic()
        pending = [
            self._engine.write(session, Descriptors([base + offset], [address], [size]))
            for session, offset, address, size in writes
        ]
        _wait(lambda: all(write.query() for write in pending))
        if any(write.failed for write in pending):
            raise RuntimeError("Mooncake could not make the plain write")
        return {"began": began, "ended": time.monotonic()}

    def export_raw(self) -> Export:
        memory = self._pools.arena.memory
        return HostSharing().export([Region(memory.data_ptr(), memory.nbytes)])[0]

    def map_raw(self, exports: dict[str, Export]) -> None:
        """Each of `exports` is under its rank's session."""
        self._mapped = {session: HostSharing().map(each) for session, each in exports.items()}
        self._shifts = {x: self._mapped[x].address - y.region.address for x, y in exports.items()}
        self._copiers = ThreadPoolExecutor(len(exports))

    def copy_raw(self, writes: list[tuple[str, int, int, int]]) -> dict[str, float]:
        """The same as `write_raw`, with one `memmove` into the peer's memory for each write."""
        base, began = self._pools.arena.memory.data_ptr(), time.monotonic()
        first, *others = (
            (address + self._shifts[session], base + offset, size)
            for session, offset, address, size in writes
        )
        running = [self._copiers.submit(ctypes.memmove, *each) for each in others]
        ctypes.memmove(*first)
        for each in running:
            each.result()
        return {"began": began, "ended": time.monotonic()}

    def idle_share(self, seconds: float) -> float:
        """The share of a core that all this process's threads use while it sleeps."""
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds

    def clock(self) -> float:
        return time.monotonic()

    def _synchronize(self) -> None:
        if self._pools.device == "cuda":
            torch.cuda.synchronize()

    def _timed(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.thread_time()
        result = call(*args, **kwargs)
        self._spent += time.thread_time() - began
        return result

    def _poll_until(self, wanted: int, busy: bool = False) -> float:
        """Returns the CPU time of the polls."""
        polling, began = 0.0, time.monotonic()
        while True:
            before = time.thread_time()
            status = self._handle.poll()
            polling += time.thread_time() - before
            if status >= wanted:
                return polling
            if status == KVPoll.Failed or time.monotonic() - began > _PATIENCE_SECONDS:
                cause = getattr(self._handle, "own_failure", self._handle.failure_exception)()
                raise RuntimeError(f"the transfer failed: {cause}")
            if busy:
                self._keep_busy()
            else:
                _pause(began)

    def _keep_busy(self) -> None:
        _count()


def _count() -> int:
    total = 0
    for _ in range(2000):
        total += 1
    return total


def _pause(began: float) -> None:
    """Polling takes CPU from the transfer, so do it only as often as it takes to be within 2%."""
    time.sleep(max(_POLL_SECONDS, (time.monotonic() - began) / 50))


def _wait(condition: Callable[[], Any]) -> None:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > _PATIENCE_SECONDS:
            raise TimeoutError(f"still waiting after {_PATIENCE_SECONDS} s")
        _pause(began)
