"""The object that a returned tensor becomes, with no framework but NumPy."""

import copy
import importlib.util
import multiprocessing
import pickle
import shutil
import weakref

import numpy as np
import probe
import pytest
import raw


def matrix():
    return probe.identity(np.arange(6, dtype="i4").reshape(2, 3))


def test_it_describes_itself():
    tensor = probe.identity(np.zeros((2, 3), "i2").T)
    assert (tensor.shape, tensor.strides, tensor.ndim, len(tensor)) == ((3, 2), (2, 6), 2, 3)
    assert (tensor.dtype, tensor.device, tensor.__dlpack_device__()) == ("int16", "cpu", (1, 0))
    assert np.result_type(tensor) == np.int16 and str(tensor.dtype) == "int16"
    assert repr(tensor) == "Tensor(shape=(3, 2), dtype=int16, device=cpu)"
    assert repr(probe.arange(1, False)) == "Tensor(shape=(1,), dtype=float32, device=cpu, read-only)"
    assert weakref.ref(tensor)() is tensor and tensor in {tensor}
    assert probe.identity(matrix().to_numpy().T).tobytes() == np.int32([0, 3, 1, 4, 2, 5]).tobytes()


@pytest.mark.parametrize(
    "value", [np.uint8(55), np.int64(-(2**62) - 1), np.uint64(2**64 - 1), np.float16(2.5), np.True_]
)
def test_one_element_is_its_number(value):
    tensor, number = probe.identity(np.array(value)), value.item()
    assert (int(tensor), float(tensor), complex(tensor), bool(tensor)) == (
        int(number),
        float(number),
        complex(number),
        True,
    )
    assert tensor == value and value == tensor and not tensor != value and tensor >= value and not tensor < value


def test_what_is_not_one_number_is_an_error():
    for convert in int, float, complex, bytes, bytearray, memoryview:
        with pytest.raises(TypeError):
            convert(matrix())
    with pytest.raises(ValueError):
        bool(matrix())
    with pytest.raises(TypeError):
        float(probe.identity(np.array(1j)))
    with pytest.raises(TypeError):
        len(probe.identity(np.array(1)))
    assert (matrix() == 4).tolist() == [[False] * 3, [False, True, False]] and not probe.identity(np.array(0.0))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_is_equal_and_independent(duplicate):
    whole = np.arange(6, dtype="f4").reshape(2, 3)
    for source in whole.T, whole[::-1, ::2], whole[:0], whole[1, 1, ...], np.broadcast_to(whole[0], (2, 3)):
        other = duplicate(probe.identity(source))
        assert type(other) is probe.Tensor and other.shape == source.shape and probe.view(other) == probe.view(source)
        probe.number(other)
    assert whole.sum() == 15
    for fields in {"code": 4, "bits": 16}, {"code": 17, "bits": 4}, {"code": 17, "bits": 4, "lanes": 2}:
        tensor = probe.identity(raw.Producer([1.5, 2.5], **fields))
        assert (repr(duplicate(tensor)), duplicate(tensor).tobytes()) == (repr(tensor), tensor.tobytes())


# The stored form. Every later version must open these bytes.
STORED = (
    b"\x80\x04\x954\x00\x00\x00\x00\x00\x00\x00\x8c\x05probe\x94\x8c\x06Tensor\x94\x93\x94\x8c\x08bfloat16\x94"
    b"K\x02K\x02\x86\x94C\x08\x80?\x00@@@\x80@\x94\x87\x94R\x94."
)


def test_a_stored_pickle_opens():
    tensor = pickle.loads(STORED)
    assert (probe.facts(tensor).dtype, tensor.shape, probe.values(tensor)) == ("bfloat16", (2, 2), [1, 2, 3, 4])
    assert pickle.dumps(tensor, 4) == STORED


def test_a_damaged_pickle_is_an_error():
    for dtype, shape, data in ("float32", (2,), b"1234"), ("float33x", (), b""), ("uint8", (2**62, 8), b""):
        with pytest.raises((BufferError, TypeError)):
            probe.Tensor(dtype, shape, data)


def test_it_pickles_as_a_numpy_array_where_no_module_exports_its_class(tmp_path):
    spec = importlib.util.spec_from_file_location("unlisted.probe", shutil.copy(probe.__file__, tmp_path))
    unlisted = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(unlisted)
    assert pickle.loads(pickle.dumps(unlisted.arange(3))).tolist() == [0, 1, 2]


def test_it_goes_to_a_spawned_process_and_back():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert probe.values(pool.apply_async(probe.copy, [matrix()]).get(120)) == [0, 1, 2, 3, 4, 5]


def test_a_reshaped_object_is_as_writable_as_its_source():
    tensor = probe.arange(4)
    probe.ops.with_shape(tensor, [2, 2]).to_numpy()[1, 0] = 9
    probe.number(probe.ops.first_row(probe.ops.with_shape(tensor, [2, 2]), 2).to_numpy()[:, ::-1])
    assert probe.view(tensor) == [1, 0, 9, 3]
    assert not probe.facts(probe.ops.with_shape(probe.arange(4, False), [2, 2])).writable


def test_a_users_own_class_is_a_producer():
    source = np.arange(4, dtype="f4")
    image = probe.ops.Image(source)
    assert np.from_dlpack(image).ctypes.data == probe.facts(image).address == source.ctypes.data
    with raw.Consumer(image.__dlpack__(max_version=(1, 0), copy=True)) as consumer:
        assert (consumer.flags, consumer.floats()) == (2, [0, 1, 2, 3])
    with pytest.raises(TypeError):
        image.__dlpack__(colour="red")
