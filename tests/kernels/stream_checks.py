"""Checks of how `CudaCopier`'s stream stands to the others. They need a GPU."""

from concurrent.futures import ThreadPoolExecutor

import torch

from sgl_disagg_ext.kernels.copier import block_until
from tests.kernels.oracle import SHAPES, Scene, finish
from tests.kernels.table_checks import Pack, delay_stream

# Some seconds on any GPU.
BUSY_CYCLES = 10_000_000_000
TORCH_STREAMS = 32


def check_copies_do_not_wait_for_the_compute_stream(copier, memory_type):
    scene = Scene(memory_type, SHAPES[1])

    def copy():
        finish(copier.gather(scene.pieces, scene.rows, scene.slot, True))
        finish(copier.scatter(scene.pieces, scene.rows, scene.slot, True))

    # A first allocation may wait for the whole device.
    copy()
    torch.cuda._sleep(BUSY_CYCLES)
    computed = torch.cuda.Event()
    computed.record()
    copy()
    assert not computed.query()
    computed.synchronize()


def check_the_stream_is_none_of_torchs(copier, memory_type):
    with copier._stream.current():
        ours = torch.cuda.current_stream().cuda_stream
    assert ours != torch.cuda.default_stream().cuda_stream
    for priority in range(0, -4, -1):
        pool = {torch.cuda.Stream(priority=priority).cuda_stream for _ in range(3 * TORCH_STREAMS)}
        assert len(pool) == TORCH_STREAMS, "this has not seen the whole of torch's pool"
        assert ours not in pool


def check_a_scatter_can_follow_the_default_stream(copier, memory_type):
    """Without following, the scatter overtakes the copy. So it is the call that orders them."""
    for follow in (False, True):
        scene = Scene(memory_type, SHAPES[1])
        old = scene.before[scene.in_slot]
        scene.memory.put_late(int(scene.in_slot[0, 0]), ~old.ravel(), BUSY_CYCLES)
        if follow:
            assert not copier.follow_default_stream().query()
        finish(copier.scatter(scene.pieces, scene.rows, scene.slot))
        assert (scene.after()[scene.in_pools] == (~old if follow else old)).all(), follow


def capture_beside(work):
    """Runs `work` on another thread in the middle of a capture, then replays the graph."""
    counter = torch.zeros(1, device="cuda")
    counter.add_(1)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor(1) as thread:
        graph.capture_begin(capture_error_mode="global")
        try:
            counter.add_(10)
            thread.submit(work).result()
            counter.add_(100)
        finally:
            graph.capture_end()
    graph.replay()
    assert counter.item() == 111


def check_a_bound_thread_leaves_a_capture_alone(copier, memory_type):
    pack = Pack(memory_type, 7)
    # The first launch of a kernel loads it.
    delay_stream(copier)

    def work():
        copier.bind_thread()
        delay_stream(copier)
        copier.follow_default_stream()
        pack.launch(copier)
        assert not pack.job.query()
        block_until(pack.job)
        assert pack.job.query()
        assert copier.read([(pack.scene.memory.address, 8)]) == pack.scene.before[:8].tobytes()

    capture_beside(work)
    pack.verify()


def check_an_unbound_thread_breaks_a_capture(copier, memory_type):
    """This shows that the check above can fail. It leaves torch unfit for another capture."""
    event = torch.cuda.Event()
    event.record()

    def work():
        torch.cuda.set_device(copier._device)
        event.query()
        event.synchronize()

    try:
        capture_beside(work)
    except RuntimeError as error:
        assert "captur" in str(error), error
    else:
        raise AssertionError("the capture survived, so `bind_thread` was not put to the test")


STREAM_CHECKS = [
    check_copies_do_not_wait_for_the_compute_stream,
    check_the_stream_is_none_of_torchs,
    check_a_scatter_can_follow_the_default_stream,
    check_a_bound_thread_leaves_a_capture_alone,
    check_an_unbound_thread_breaks_a_capture,
]
