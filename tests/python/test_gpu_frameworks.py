"""torch, CuPy and JAX on a real GPU, on side streams with slow work pending."""

import os
import threading

import driver
import pytest

if driver.SIMULATED:
    pytest.skip("needs a real GPU", allow_module_level=True)

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import cupy
import dlbridge_cuda as example
import jax
import jax.numpy as jnp
import numpy as np
import probe
import torch
from probe import cuda

VALUES = [1, 2, 3, 4]


class Torch:
    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.handle, self.current = self.stream.cuda_stream, torch.cuda.stream(self.stream)

    array = staticmethod(lambda values: torch.tensor(values, dtype=torch.float32, device="cuda"))
    address = staticmethod(torch.Tensor.data_ptr)
    take = staticmethod(torch.from_dlpack)


class TorchByTable(Torch):
    take = staticmethod(probe.Tensor.to_torch)


class CuPy:
    def __init__(self):
        self.current = self.stream = cupy.cuda.Stream(non_blocking=True)
        self.handle = self.stream.ptr

    array = staticmethod(lambda values: cupy.array(values, "f4"))
    address = staticmethod(lambda x: x.data.ptr)
    take = staticmethod(cupy.from_dlpack)


@pytest.fixture(params=[Torch, TorchByTable, CuPy])
def side(request):
    """A framework, with a side stream current and its kernels loaded."""
    framework = request.param()
    with framework.current:
        warm = framework.array(VALUES)
        warm += 1
        warm *= 0
        cuda.read(cuda.double_lent(warm + 0)), cuda.read(cuda.pending(VALUES)), cuda.flush()
        yield framework
    cuda.flush()


def pending(side):
    x = side.array([0, 1, 2, 3])
    side.stream.synchronize()
    driver.stall(side.handle)
    x += 1
    return x


def test_we_wait_for_the_framework(side):
    x = pending(side)
    tensor = probe.identity(x)
    assert driver.is_busy(side.handle) and probe.facts(tensor).address == side.address(x)
    assert cuda.read(tensor) == VALUES


def test_the_framework_waits_for_us(side):
    tensor = cuda.pending([0, 1, 2, 3])
    x = side.take(tensor)
    assert driver.is_busy(side.handle) and side.address(x) == probe.facts(tensor).address
    del tensor
    assert (x + 0).tolist() == VALUES


def test_the_framework_sees_our_write(side):
    x = pending(side)
    cuda.increment_slowly(x)
    assert (x + 0).tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(("through", "factor"), [(probe.through_candle, 1), (cuda.double_lent, 2)])
def test_candle_reads_before_the_framework_overwrites(side, through, factor):
    x = pending(side)
    result = through(x)
    x *= 0
    del x
    assert side.take(result).tolist() == [factor * value for value in VALUES]


def test_our_memory_outlasts_the_frameworks_work(side):
    x = side.take(cuda.to_cuda(np.float32(VALUES)))
    driver.stall(side.handle)
    result = x + 0
    del x
    litter = [cuda.to_cuda(np.zeros(4, "f4")) for _ in range(8)]
    assert result.tolist() == VALUES and litter


@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64", "float8_e4m3fn"]
)
def test_torch_layouts_and_dtypes_go_through_candle(dtype):
    whole = (torch.arange(5 * 67 * 33, device="cuda") % 13).reshape(5, 67, 33).to(getattr(torch, dtype))
    for x in whole, whole.permute(2, 0, 1), whole[1:, ::3, 2:], whole[0, 0].expand(4, 33), whole[:0], whole[1, 1, 1]:
        back = probe.through_candle(x).to_torch()
        assert back.dtype == x.dtype and torch.equal(back.float(), x.float())


def test_a_strided_copy_of_more_than_two_to_the_32_elements():
    x = torch.arange(251, dtype=torch.uint8, device="cuda")[:, None].expand(251, 17_200_001)
    back = probe.through_candle(x).to_torch()
    assert torch.equal(back.amin(1), x[:, 0]) and torch.equal(back.amax(1), x[:, 0])


def test_a_reversed_cupy_array_is_right_or_refused():
    try:
        assert cuda.read(probe.through_candle(cupy.array([4, 3, 2, 1], "f4")[::-1])) == VALUES
    except BufferError as error:  # Some versions export a stride of 2**62 - 1.
        assert "span overflows" in str(error)


def test_cupy_managed_memory_is_viewed_after_pending_work():
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed), cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.array([0, 1, 2, 3], "f4")
        driver.stall(stream.ptr)
        x += 1
        assert probe.facts(x).device == "cuda_managed" and probe.view(x) == VALUES


def test_a_pinned_torch_tensor_is_host_memory_and_is_waited_for():
    side, pinned = Torch(), torch.zeros(4).pin_memory()
    with side.current:
        pinned.copy_(pending(side), non_blocking=True)
        assert probe.view(pinned) == VALUES


def test_jax_both_ways():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20_000, lambda _, x: x + 1, x) - 20_000)
    slow(jnp.zeros(4, "f4")).block_until_ready()
    x = slow(jnp.array(VALUES, "f4"))
    assert cuda.read(x) == VALUES and probe.facts(x).address == x.unsafe_buffer_pointer()
    for take in jnp.from_dlpack, probe.Tensor.to_jax:
        tensor = cuda.pending([0, 1, 2, 3])
        x = take(tensor)
        assert (x + 0).tolist() == VALUES and x.unsafe_buffer_pointer() == probe.facts(tensor).address
    assert probe.through_candle(jnp.ones(3, jnp.bfloat16)).to_jax().tolist() == [1, 1, 1]
    assert cuda.InCandle(x).export().to_jax().tolist() == VALUES


def test_an_op_gives_the_callers_kind_of_array_on_the_callers_stream(side):
    example.scale(side.array(VALUES), 1)
    y = example.scale(x := pending(side), 2)
    assert driver.is_busy(side.handle) and type(y) is type(x) and y.tolist() == [2, 4, 6, 8]
    assert example.scale(x[::2], 2).tolist() == [2, 6] and example.scale(x[:0], 2).tolist() == []


def test_an_ops_result_is_in_the_callers_pool():
    for x, used in [
        (torch.ones(1 << 20, device="cuda"), torch.cuda.memory_allocated),
        (cupy.ones(1 << 20, "f4"), cupy.get_default_memory_pool().used_bytes),
    ]:
        before, y = used(), example.scale(x, 2)
        assert used() == before + (4 << 20)
        del y
        assert used() == before


def test_a_slow_kernel_on_a_third_stream_does_not_delay_ours(side):
    third, x = driver.stream(), side.array(VALUES)
    steps = [lambda x: example.scale(x, 1), probe.through_candle, cuda.to_cuda, cuda.double_lent]
    for is_measured in False, True:
        for _ in range(5 * is_measured):
            driver.stall(third)
        y = x
        for step in steps:
            y = side.take(probe.identity(step(y)))
        assert cuda.read(y) == y.tolist() == [2, 4, 6, 8]
    assert driver.is_busy(third)


def test_an_op_is_captured_in_torchs_graph_and_replayed():
    x, graph = torch.zeros(2, 2, device="cuda"), torch.cuda.CUDAGraph()
    cuda.increment_slowly(example.scale(x.T, 1))
    with torch.cuda.graph(graph):
        y = example.scale(example.scale(x + 1, 2).T, 3)
        cuda.increment_slowly(y)  # This forks to another stream, and joins.
        z = y + 0
    for value in 1, 2:
        x.copy_(torch.tensor([[0, value], [0, 0]]))
        graph.replay()
        assert z.tolist() == [[7, 7], [6 * value + 7, 7]]


def test_an_op_is_captured_in_cupys_graph_and_replayed():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(4, "f4")
        example.scale(x, 1)
        stream.begin_capture()
        y = example.scale(x, 2)
        graph = stream.end_capture()
        x += 3
        graph.launch()
        assert y.tolist() == [6] * 4


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_dropping_tensors_does_not_break_a_capture(on_a_thread):
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    sources = [x + 1, cupy.ones(4, "f4"), jnp.ones(4, "f4"), cuda.pending(VALUES), probe.through_candle(x)]
    held = [probe.identity(source) for source in sources]
    held += [cuda.pending(VALUES).to_torch(), cupy.from_dlpack(cuda.pending(VALUES)), cuda.pending(VALUES).to_jax()]
    assert all(map(cuda.read, held))
    del sources
    with torch.cuda.graph(graph):
        x += 1
        if on_a_thread:
            thread = threading.Thread(target=held.clear)
            thread.start(), thread.join()
        held.clear()
        threading.Event().wait(0.2)  # The release queue's thread gets its turn.
        x += 1
    graph.replay()
    assert x.tolist() == [2] * 4


def test_numba_both_ways():
    from numba import cuda as numba

    stream = numba.stream()
    x = numba.to_device(np.float32([0, 1, 2, 3]), stream)
    interface = type("Interface", (), {"__cuda_array_interface__": x.__cuda_array_interface__})
    cuda.increment_slowly(interface())
    assert x.copy_to_host().tolist() == cuda.read(x) == VALUES
    assert numba.as_cuda_array(cuda.pending([0, 1, 2, 3])).copy_to_host().tolist() == VALUES
    assert cupy.asarray(cuda.pending([0, 1, 2, 3])).tolist() == VALUES
