"""Capsules, `__dlpack__`, exchange tables and buffers, with no framework but NumPy."""

import array
import ctypes
import enum
import mmap
import sys

import numpy as np
import probe
import pytest
import raw
from raw import Consumer, Legacy, OldProducer, Producer, TableProducer, Versioned

FOUR = [0, 1, 2, 3]
V1 = {"max_version": (1, 0)}


@pytest.mark.parametrize("kind", [Legacy, Versioned])
def test_a_bare_capsule_is_used_once(kind):
    producer = Producer()
    capsule = producer.capsule(kind)
    assert probe.view(capsule) == FOUR
    with pytest.raises(BufferError, match="used already"):
        probe.view(capsule)
    assert producer.deleted == 1


def test_an_old_signature_is_retried_with_its_stream():
    assert probe.view(OldProducer()) == FOUR
    assert not probe.facts(OldProducer()).writable
    on_gpu = OldProducer(device=(2, 0))
    assert probe.facts(on_gpu).device == "cuda:0"
    assert on_gpu.calls == [{"stream": 1}]


@pytest.mark.parametrize(
    ("device", "stream"), [(1, {}), (3, {}), (2, {"stream": 1}), (13, {"stream": 1}), (10, {"stream": None})]
)
def test_each_device_is_given_a_stream_that_it_accepts(device, stream):
    producer = Producer(device=(device, 0))
    probe.facts(producer)
    assert producer.calls == [stream | {"max_version": (1, 4)}]


def test_a_gpu_producer_that_does_not_say_so_is_asked_again():
    class Silent(Producer):
        __dlpack_device__ = property()

    producer = Silent(device=(2, 0))
    probe.facts(producer)
    assert [call.get("stream") for call in producer.calls] == [None, 1] and producer.deleted == 2


def test_only_a_type_error_is_retried():
    class Refuses(Producer):
        def __dlpack__(self, **arguments):
            self.calls.append(arguments)
            raise BufferError("not today")

    producer = Refuses()
    with pytest.raises(BufferError, match="not today"):
        probe.view(producer)
    assert len(producer.calls) == 1


def test_a_pinned_tensor_whose_capsule_says_cpu_is_host_memory():
    class Pinned(Producer):
        def __dlpack_device__(self):
            return (3, 0)

    assert probe.view(Pinned()) == FOUR


def test_device_code_may_be_any_enum_member():
    class WithEnum(Producer):
        def __dlpack_device__(self):
            return (enum.Enum("DeviceType", {"CPU": 1}).CPU, 0)

    assert probe.view(WithEnum()) == FOUR


@pytest.mark.parametrize(("copy", "is_shared"), [(None, True), (False, True), (True, False)])
def test_pinned_memory_is_exported_to_cpu(copy, is_shared):
    tensor = probe.identity(Producer(device=(3, 0)))
    with Consumer(tensor.__dlpack__(dl_device=None if copy else (1, 0), copy=copy, **V1)) as consumer:
        assert (consumer.floats(), tuple(consumer.tensor.device)) == (FOUR, (1, 0))
        assert (consumer.address == probe.facts(tensor).address) == is_shared


def test_a_producer_that_only_accepts_no_stream_is_given_none():
    class RefusesStreams(Producer):
        def __dlpack__(self, stream=None, **arguments):
            if stream is not None:
                raise RuntimeError("stream must be None")
            return super().__dlpack__(**arguments)

    assert probe.facts(RefusesStreams(device=(2, 0))).device == "cuda:0"


def test_padded_elements_only_go_to_a_version_that_has_the_flag():
    tensor = probe.identity(Producer(code=17, bits=4, flags=4))
    for version in None, (1, 0):
        with pytest.raises(BufferError, match="max_version"):
            tensor.__dlpack__(max_version=version)
    with Consumer(tensor.__dlpack__(max_version=(1, 1))) as consumer:
        assert consumer.flags == 4


def test_a_table_is_used_unless_a_subclass_overrides_dlpack():
    class Inherits(TableProducer):
        pass

    class Overrides(TableProducer):
        def __dlpack__(self, **arguments):
            return Producer([9]).__dlpack__(**arguments)

    for producer in TableProducer(), Inherits():
        assert probe.view(producer) == FOUR and producer.calls == ["table"] and producer.deleted == 1
    assert probe.view(Overrides()) == [9]


def test_malformed_headers_are_errors_with_one_deleter_call(isolated):
    isolated("""
        import pytest, raw
        for kind in raw.Producer, raw.OldProducer, raw.TableProducer:
            for producer in [
                kind(shape=[2, 2], strides=[2**62 - 1, 1]),
                kind(shape=[2**32, 2**32, 16]),
                kind(shape=[-1]),
                kind(ndim=-1),
                kind(data=None),
            ]:
                with pytest.raises(BufferError, match="malformed"):
                    probe.view(producer)
                assert producer.deleted == 1
    """)


@pytest.mark.parametrize("strides", [[1, 1], [-3, 1]])
def test_the_stride_of_a_unit_axis_does_not_matter(strides):
    assert probe.identity(Producer(shape=[1, 4], strides=strides)).strides == (16, 4)


@pytest.mark.parametrize("thing", [None, 1.5, [1.0], "text", np.ndarray])
def test_other_objects_are_type_errors(thing):
    with pytest.raises(TypeError):
        probe.view(thing)


def test_errors_say_what_came_and_what_was_wanted():
    with pytest.raises(TypeError, match="expected a tensor .* found `list`"):
        probe.view([1.0])
    with pytest.raises(TypeError, match="expected a tensor of float32, found float64"):
        probe.view(np.zeros(2))
    with pytest.raises(TypeError, match="expected a tensor of rank 2, found rank 1"):
        probe.matrix(Producer(code=4, bits=16))
    with pytest.raises(TypeError, match="expected a DLPack capsule"):
        probe.view(TableProducer.__dlpack_c_exchange_api__)
    with pytest.raises(OverflowError, match="300 does not fit in uint8"):
        probe.to_u8(np.array([300]))
    with pytest.raises(MemoryError):
        probe.copy(Producer(shape=[2**55], strides=[0]))


def test_buffers_come_in():
    assert probe.values(b"\x01\x02") == [1, 2] and not probe.facts(b"").writable
    assert probe.facts(bytearray(2)).writable and probe.facts(mmap.mmap(-1, 8)).shape == [8]
    for code in "bBhHiIlLqQfd":
        assert probe.values(array.array(code, FOUR)) == FOUR
    assert probe.view(memoryview(array.array("f", FOUR))[::-2]) == [3, 1]
    assert probe.facts(memoryview(bytes(24)).cast("f", [2, 3])).strides == [3, 1]
    assert probe.view(((ctypes.c_float * 2) * 2)((0, 1), (2, 3))) == FOUR
    assert probe.view(ctypes.c_float(2)) == probe.view(np.float32(2)) == [2]
    with pytest.raises(TypeError, match="format"):
        probe.facts((ctypes.c_void_p * 2)())


def test_a_buffer_cannot_be_resized_while_rust_holds_it():
    source = array.array("f", FOUR)
    held = probe.Held(source)
    with pytest.raises(BufferError):
        source.extend(range(10000))
    del held
    source.append(4)


def test_a_buffer_is_released_at_once_where_symbols_are_found_as_on_windows(isolated):
    isolated("""
        import ctypes
        ctypes.CDLL = None  # There, only `ctypes.pythonapi` reaches the interpreter's functions.
        data = bytearray(4)
        for _ in range(1000):
            probe.facts(data)
            data.extend(b"more")
    """)


def test_dlpack_follows_the_standard():
    tensor = probe.arange(4)
    address = probe.facts(tensor).address
    for version, name in (
        (None, Legacy.fresh),
        ((0, 8), Legacy.fresh),
        ((1, 0), Versioned.fresh),
        ((7, 0), Versioned.fresh),
    ):
        assert raw.get_name(tensor.__dlpack__(max_version=version)) == name
    for arguments in {}, {"copy": False}, {"dl_device": (1, 0)}, {"stream": -1}:
        with Consumer(tensor.__dlpack__(**V1, **arguments)) as consumer:
            assert (consumer.address, consumer.flags, consumer.floats()) == (address, 0, FOUR)
    with Consumer(probe.arange(4, False).__dlpack__(**V1, copy=True)) as consumer:
        assert (consumer.flags, consumer.floats()) == (2, FOUR)
    with pytest.raises(BufferError, match="cuda:0"):
        tensor.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream"):
        tensor.__dlpack__(stream=1)
    with pytest.raises(TypeError):
        tensor.__dlpack__(None)


def test_a_legacy_consumer_gets_a_dense_copy_of_what_it_would_misuse():
    for tensor in probe.arange(4, False), probe.identity(np.arange(4, dtype="f4")[::-1]):
        with Consumer(tensor.__dlpack__()) as consumer:
            assert consumer.address % 64 == 0 and consumer.address != probe.facts(tensor).address
            assert consumer.offsets() == FOUR and consumer.floats() == probe.view(tensor)
        with pytest.raises(BufferError, match="copy=False"):
            tensor.__dlpack__(copy=False)


def test_copies_for_legacy_consumers_are_current_and_independent():
    source = np.arange(8, dtype="f4")[::2]
    tensor = probe.identity(source)
    with Consumer(tensor.__dlpack__()) as first:
        source += 1
        with Consumer(tensor.__dlpack__()) as later:
            assert (first.floats(), later.floats()) == ([0, 2, 4, 6], [1, 3, 5, 7])


@pytest.mark.parametrize("arguments", [{}, V1])
def test_memory_lives_as_long_as_its_last_user(live, arguments):
    capsule = probe.arange(4).__dlpack__(**arguments)
    assert live() == 1
    del capsule
    assert live() == 0
    with Consumer(probe.arange(4).__dlpack__(**arguments)) as consumer:
        assert live() == 1 and consumer.floats() == FOUR
    assert live() == 0


def test_an_exception_in_flight_survives_a_release():
    def fail():
        raise KeyError("in flight")

    producer = Producer()
    for make in probe.identity, lambda x: probe.identity(x).__dlpack__(), lambda x: probe.identity(x).to_numpy():
        with pytest.raises(KeyError, match="in flight"):
            (make(producer), fail())
    assert producer.deleted == 3


def test_our_own_object_comes_back_as_the_same_handle(live):
    tensor = probe.arange(4)
    references = sys.getrefcount(tensor)
    for _ in range(200_000):  # A chain this long would overflow the stack when dropped.
        again = probe.identity(tensor)
        assert sys.getrefcount(tensor) == references
        tensor = again
        del again
    probe.assign(tensor, np.ones(4, "f4"))
    assert probe.view(tensor) == [1] * 4
    with pytest.raises(BufferError, match="already borrowed"):
        probe.assign(tensor, tensor)
    del tensor
    assert live() == 0


def test_our_table_exports_imports_and_allocates(live):
    table, out = raw.Table.of(probe.Tensor), ctypes.c_void_p()
    assert list(table.version) == [1, 4]
    assert table.from_object(probe.arange(4, False), out) == 0
    assert Versioned.from_address(out.value).flags == 1
    back = ctypes.py_object()
    assert table.to_object(out, back) == 0 and probe.view(back.value) == FOUR
    ctypes.pythonapi.Py_DecRef(back)
    assert live() == 0
    with pytest.raises(TypeError):
        table.from_object("text", out)
    assert table.work_stream(2, 0, out) == 0 and out.value is None

    errors = []
    report = raw.SetError(lambda _, kind, message: errors.append(kind))
    prototype = raw.Tensor(device=(1, 0), ndim=1, code=2, bits=32, lanes=1, shape=(ctypes.c_int64 * 1)(3))
    assert table.allocate(prototype, out, None, report) == 0
    assert probe.view(raw.new_capsule(out, Versioned.fresh, None)) == [0, 0, 0]
    prototype.device[0] = 2
    assert table.allocate(prototype, out, None, report) == -1 and errors == [b"BufferError"]


def test_without_cuda_support_device_data_only_goes_on_in_order():
    producer = TableProducer(device=(2, 0))
    tensor = probe.identity(producer)
    assert producer.calls[-1]["stream"] == 1
    for stream in None, 1, 2, -1:
        tensor.__dlpack__(stream=stream)
    for arguments in {"stream": 0x7F00}, {"copy": True}, {"dl_device": (1, 0)}:
        with pytest.raises(BufferError, match="`cuda` feature"):
            tensor.__dlpack__(**arguments)
    with pytest.raises(ValueError):
        tensor.__dlpack__(stream=0)
    for to_host in probe.view, np.asarray:
        with pytest.raises(BufferError, match="move it to the host"):
            to_host(tensor)
        with pytest.raises(RuntimeError, match="`cuda` feature"):
            to_host(probe.identity(Producer(device=(13, 0))))
    with pytest.raises(BufferError, match="default stream"):
        probe.identity(Producer(device=(10, 0))).__dlpack__(stream=0x7F00)


def test_frameworks_are_imported_only_when_asked_for(isolated):
    isolated("""
        import array, sys, raw
        probe.view(probe.identity(array.array("f", [1]))), probe.view(raw.Producer())
        assert not {"numpy", "torch", "jax", "ml_dtypes"} & set(sys.modules)
        probe.arange(1).to_numpy()
        assert not {"torch", "jax", "ml_dtypes"} & set(sys.modules)
    """)
