"""Stream order at the Python boundary, on the simulated driver or a real one."""

import ctypes

import driver
import numpy as np
import probe
import pytest
import raw
from probe import cuda

VALUES, V1 = [1, 2, 3, 4], {"max_version": (1, 0)}


@pytest.fixture(autouse=True)
def settled():
    cuda.read(cuda.pending(VALUES))  # Loading kernels can wait for the whole device.
    yield
    cuda.flush()
    driver.call("cuCtxSynchronize")
    assert not driver.SIMULATED or driver.library.sim_faults() == 0


class Producer(raw.Producer):
    """Has slow work pending on a side stream. Like torch, it orders nothing unless given a stream."""

    def __init__(self):
        self.side = driver.stream()
        super().__init__(device=(2, 0), data=driver.pending(VALUES, self.side))

    def __dlpack__(self, stream=-1, **arguments):
        assert stream not in (0, 2)
        if stream != -1:
            event = driver.make("cuEventCreate", 2)
            driver.call("cuEventRecord", event, self.side)
            driver.call("cuStreamWaitEvent", stream, event, 0)
        return super().__dlpack__(**arguments)


class OldProducer(Producer):
    def __dlpack__(self, stream=-1):
        return super().__dlpack__(stream)


class TableProducer(raw.TableProducer):
    def __init__(self):
        raw.TableProducer.stream = self.side = driver.stream()
        super().__init__(device=(2, 0), data=driver.pending(VALUES, self.side))


@pytest.mark.parametrize("kind", [Producer, OldProducer, TableProducer])
def test_we_wait_for_the_producer_and_the_host_does_not(kind):
    producer = kind()
    tensor = probe.identity(producer)
    assert driver.is_busy(producer.side) and probe.facts(tensor).address == producer.fields["data"]
    assert cuda.read(tensor) == VALUES
    assert cuda.to_host(probe.through_candle(kind())).to_numpy().tolist() == VALUES


@pytest.mark.parametrize("kind", [Producer, TableProducer])
def test_the_producer_sees_our_write_and_is_released_after_it(kind):
    producer = kind()
    cuda.increment_slowly(producer)
    assert producer.deleted == 0
    assert driver.read(producer.fields["data"], 4, driver.LEGACY if kind is Producer else producer.side) == [2, 3, 4, 5]
    cuda.flush()
    assert producer.deleted == 1


def test_our_own_object_is_written_in_place():
    tensor = cuda.pending([0, 1, 2, 3])
    cuda.increment_slowly(tensor)
    assert cuda.read(tensor) == [2, 3, 4, 5]


def test_a_bare_capsule_waits_for_the_whole_device():
    assert cuda.read(Producer().capsule(raw.Versioned)) == VALUES


def test_pinned_memory_is_waited_for_though_its_capsule_says_cpu():
    class Pinned(raw.Producer):
        def __dlpack_device__(self):
            return (3, 0)

    address, side = driver.make("cuMemHostAlloc", 16, 0), driver.LEGACY
    driver.call("cuMemcpyDtoHAsync_v2", address, driver.pending(VALUES, side), 16, side)
    assert probe.view(Pinned(data=address)) == VALUES


@pytest.mark.parametrize("arguments", [{}, V1])
@pytest.mark.parametrize("stream", [None, driver.LEGACY, driver.PER_THREAD, "side"])
def test_every_stream_value_is_honoured(stream, arguments):
    stream = driver.stream() if stream == "side" else stream
    tensor = cuda.pending([0, 1, 2, 3])
    with raw.Consumer(tensor.__dlpack__(stream=stream, **arguments)) as consumer:
        assert consumer.address == probe.facts(tensor).address
        assert driver.read(consumer.address, 4, stream or driver.LEGACY) == VALUES


def test_minus_one_orders_nothing_and_zero_is_refused():
    tensor = cuda.pending([0, 1, 2, 3])
    with raw.Consumer(tensor.__dlpack__(stream=-1)) as consumer:
        assert driver.read(consumer.address, 4, driver.LEGACY) == [0, 1, 2, 3]
    for stream in 0, -2:
        with pytest.raises(ValueError, match="stream"):
            tensor.__dlpack__(stream=stream)


def test_our_table_orders_the_stream_that_it_names():
    table, out, stream = raw.Table.of(probe.Tensor), ctypes.c_void_p(), ctypes.c_void_p()
    assert table.from_object(cuda.pending([0, 1, 2, 3]), out) == table.work_stream(2, 0, stream) == 0
    with raw.Consumer(raw.new_capsule(out, raw.Versioned.fresh, None)) as consumer:
        assert driver.read(consumer.address, 4, stream.value or 0) == VALUES


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_an_op_runs_on_the_frameworks_stream_and_in_its_pool_with_no_ordering(isolated, framework):
    isolated(f"""
        import ctypes, driver, os, raw, stand_ins
        Array = stand_ins.{framework}()
        probe.cuda.plus_one(Array(driver.upload([0] * 4)))
        x, address = Array(driver.pending([0, 1, 2, 3], Array.current)), Array.pool[-1]
        threads, _ = os.listdir("/proc/self/task"), driver.SIMULATED and driver.take_calls()
        y = probe.cuda.plus_one(x)
        assert not driver.SIMULATED or driver.take_calls() == [0, 1, 0, 0, 0]
        assert threads == os.listdir("/proc/self/task") and driver.is_busy(Array.current)
        assert (type(y), y.address, y.tolist()) == (Array, address, [1, 2, 3, 4])

        assert probe.ops.like(x, probe.cuda.pending([0, 1, 2, 3])).tolist() == [1, 2, 3, 4]
        probe.cuda.increment_slowly(x)
        assert x.tolist() == [1, 2, 3, 4]

        # A kernel that takes our object beside the framework's gets one stream from both.
        stream = ctypes.c_void_p()
        assert raw.Table.of(probe.Tensor).work_stream(2, 0, stream) == 0 and stream.value == Array.current
    """)


def test_a_torch_tensor_that_comes_back_on_another_stream_waits_for_its_first(isolated):
    isolated("""
        import driver, stand_ins
        Tensor = stand_ins.torch()
        kept = probe.identity(Tensor(driver.pending([1, 2, 3, 4], Tensor.current)))
        Tensor.current = driver.stream()
        assert kept.to_torch().tolist() == [1, 2, 3, 4]
    """)


def test_a_producer_is_asked_with_its_own_device_current():
    class OnTheLastDevice(raw.Producer):
        def __dlpack__(self, **arguments):
            self.current = driver.make("cuCtxGetCurrent")
            return super().__dlpack__(**arguments)

    last, before = (driver.make("cuDeviceGetCount") or 0) - 1, driver.make("cuCtxGetCurrent")
    probe.facts(producer := OnTheLastDevice(device=(2, last)))
    assert (
        producer.current == driver.make("cuDevicePrimaryCtxRetain", last) and driver.make("cuCtxGetCurrent") == before
    )


class Interface:
    def __init__(self, address, **fields):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (4,),
            "typestr": "<f4",
            "data": (address, False),
        } | fields


def test_the_cuda_array_interface_comes_in_with_its_stream():
    side = driver.stream()
    address = driver.pending([4, 3, 2, 1], side)
    reversed_ = Interface(address + 12, strides=(-4,), stream=side)
    assert cuda.to_host(reversed_).to_numpy().tolist() == VALUES
    cuda.increment_slowly(Interface(address, stream=side))
    assert driver.read(address, 4, side) == [5, 4, 3, 2]
    assert not probe.facts(Interface(0, data=(address, True))).writable
    for fields in (
        {"stream": 0},
        {"mask": 1},
        {"typestr": ">f4"},
        {"strides": (4, 4)},
        {"shape": (-1,)},
        {"data": (8, 0)},
    ):
        with pytest.raises((BufferError, TypeError, ValueError)):
            probe.facts(Interface(address, **fields))


def test_the_cuda_array_interface_goes_out_with_its_stream():
    tensor = cuda.pending([0, 1, 2, 3])
    interface = tensor.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"], interface["data"][1]) == ((4,), "<f4", False)
    assert driver.read(interface["data"][0], 4, interface["stream"]) == VALUES
    # A consumer may go on to use any stream.
    side, out = driver.stream(), driver.upload([0] * 4)
    driver.stall(side)
    driver.call("cuMemcpyDtoDAsync_v2", out, interface["data"][0], 16, side)
    tensor = cuda.pending([0] * 4)
    assert cuda.read(tensor) == [1] * 4 and driver.read(out, 4, side) == VALUES
    assert not hasattr(tensor, "__array_interface__") and not hasattr(probe.arange(1), "__cuda_array_interface__")


def test_a_copy_is_made_on_the_device_and_in_order():
    tensor, side = cuda.pending([0, 1, 2, 3]), driver.stream()
    with raw.Consumer(tensor.__dlpack__(stream=side, copy=True, **V1)) as consumer:
        assert (consumer.flags, list(consumer.tensor.device)) == (2, [2, 0])
        assert consumer.address != probe.facts(tensor).address and driver.read(consumer.address, 4, side) == VALUES


def test_the_host_gets_a_copy_only_by_asking():
    tensor = cuda.pending([0, 1, 2, 3])
    assert repr(tensor) == "Tensor(shape=(4,), dtype=float32, device=cuda:0)"
    assert np.from_dlpack(tensor, device="cpu").tolist() == VALUES
    with pytest.raises(BufferError):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(BufferError, match="cuda:1"):
        tensor.__dlpack__(dl_device=(2, 1))
    for to_host in probe.view, np.asarray:
        with pytest.raises(BufferError, match="move it to the host"):
            to_host(tensor)
    assert cuda.read(cuda.to_cuda(np.float32([4, 3, 2, 1])[::-1])) == VALUES


def test_managed_memory_is_viewed_after_pending_work():
    address, side = driver.make("cuMemAllocManaged", 16, 1), driver.LEGACY
    driver.call("cuMemcpyDtoDAsync_v2", address, driver.pending(VALUES, side), 16, side)
    assert probe.view(raw.Producer(device=(13, 0), data=address)) == VALUES


def test_exit_with_releases_pending_is_clean(isolated):
    result = isolated("""
        import driver, raw
        kept = probe.cuda.pending([1])
        for _ in range(3):
            probe.cuda.pending([1]).__dlpack__(stream=driver.stream())
            probe.cuda.view(raw.Producer(device=(2, 0), data=driver.upload([1, 2, 3, 4])))
    """)
    assert result.stderr == ""
