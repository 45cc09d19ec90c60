"""NumPy's ordinary but awkward arrays."""

import numpy as np
import probe
import pytest


def test_a_reversed_array_is_viewed_and_written_in_place():
    source = np.arange(4, dtype="f4")
    assert probe.view(source[::-1]) == [3, 2, 1, 0]
    probe.number(source[::-1])
    assert source.tolist() == [3, 2, 1, 0]


def test_empty_arrays_are_empty_views():
    for empty in np.zeros((0, 3), "f4"), np.frombuffer(bytearray(9), "f4", count=0, offset=1):
        probe.number(empty)
        assert probe.view(empty) == [] and probe.identity(empty).to_numpy().shape == empty.shape


def test_misaligned_data_is_refused_as_a_view_and_right_as_a_copy():
    odd = np.frombuffer(b"\0" + np.float32([1.5, 2]).tobytes(), "f4", offset=1)
    with pytest.raises(BufferError, match="not aligned"):
        probe.view(odd)
    assert probe.view(probe.copy(odd)) == probe.view(probe.through_candle(odd)) == [1.5, 2]


def test_odd_bools_are_refused_as_a_view_and_right_as_a_copy():
    odd = np.array([2, 255], "u1").view(bool)
    with pytest.raises(BufferError, match="byte 255"):
        probe.view_bool(odd)
    assert probe.view_bool(probe.copy(odd)) == [True, True]


def test_a_mutable_argument_is_exclusive():
    image = np.zeros((4, 5, 3), "f4")
    for overlapping in image, image[::-1]:
        with pytest.raises(BufferError, match="already borrowed"):
            probe.assign(image, overlapping)
    image[..., 2] = 7
    probe.assign(image[..., 0], image[..., 2])
    probe.assign(image[:, 0], image[:, 1])
    assert image[0, 0].tolist() == [7, 0, 7]
    with pytest.raises(BufferError, match="read-only"):
        probe.number(np.broadcast_to(np.float32(1), 4))
    with pytest.raises(BufferError, match="overlap"):
        probe.number(np.lib.stride_tricks.as_strided(image, [2, 2], [4, 4]))


def test_masked_items_are_an_error():
    with pytest.raises(BufferError, match="masked"):
        probe.view(np.ma.array(np.float32([1, 2]), mask=[False, True]))
    assert probe.view(np.ma.array(np.float32([1, 2]), mask=False)) == [1, 2]


def test_subclasses_work_and_their_overrides_are_used(tmp_path):
    class Doubles(np.ndarray):
        def __dlpack__(self, **arguments):
            return (np.asarray(self) * 2).__dlpack__(**arguments)

    assert probe.view(np.float32([1, 2]).view(Doubles)) == [2, 4]
    probe.number(np.memmap(tmp_path / "map", "f4", "w+", shape=3))
    assert np.fromfile(tmp_path / "map", "f4").tolist() == [0, 1, 2]


def test_what_dlpack_cannot_say_is_refused():
    for dtype in object, "U2", "S2", "M8[s]", "m8[s]", np.longdouble, "f4,f4", "V4":
        with pytest.raises(TypeError, match="dtype that DLPack has"):
            probe.facts(np.zeros(2, dtype))
    with pytest.raises(BufferError, match="byte order"):
        probe.view(np.zeros(2, ">f4"))
    with pytest.raises(BufferError, match="whole elements"):
        probe.view(np.zeros(2, "f4,u1")["f0"])
    assert probe.facts(np.zeros(2, "f4,i4")["f0"]).strides == [2]


@pytest.mark.parametrize("dtype", "?bBhHiIlLqQefdFD")
def test_every_way_in_gives_what_dlpack_does(dtype):
    source = np.zeros((3, 4), dtype)
    is_versioned = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    for view in (
        source,
        source.T,
        source[::-1, 1::2],
        source[1:2, 2:3],
        np.broadcast_to(source[0], (2, 4)),
        source[0, 0, ...],
    ):
        theirs = probe.facts(view.__dlpack__(max_version=(1, 0)) if is_versioned else memoryview(view))
        for ours in map(probe.facts, [view, view, memoryview(view)]):  # The first puts the dtype in a cache.
            for fact in "address", "shape", "strides", "dtype", "writable":
                assert getattr(ours, fact) == getattr(theirs, fact)
    assert not probe.facts(np.broadcast_arrays(source[0], source)[0]).writable


class Interface:
    def __init__(self, tensor):
        self.tensor, self.__array_interface__ = tensor, tensor.__array_interface__


# Older versions use the legacy ABI, take everything by it as read-only, and have no `copy`.
FROM_DLPACK = [np.from_dlpack] if np.lib.NumpyVersion(np.__version__) >= "2.2.5" else []


@pytest.mark.parametrize(
    "convert", [np.asarray, *FROM_DLPACK, probe.Tensor.to_numpy, lambda x: np.asarray(Interface(x))]
)
def test_numpy_shares_our_memory_and_read_only_stays_so(convert, live):
    for writable in True, False:
        array = convert(probe.arange(4, writable))
        assert (array.tolist(), array.dtype, array.flags.writeable, live()) == ([0, 1, 2, 3], "f4", writable, 1)
    with pytest.raises(ValueError):
        array.flags.writeable = True
    del array
    assert live() == 0


def test_a_copy_is_independent():
    tensor = probe.arange(2, False)
    for copy in *(take(tensor, copy=True) for take in FROM_DLPACK), tensor.to_numpy(copy=True), np.array(tensor):
        copy[0] = 9
    assert probe.view(tensor) == [0, 1]


def test_a_candle_result_is_writable():
    result = probe.through_candle(np.float32([1, 2]))
    probe.to_framework(result, "numpy")[0] = 5
    assert probe.view(probe.through_candle(result)) == [5, 2]
    probe.number(result)
    assert probe.view(result) == [0, 1]


def test_scalars_have_their_dtype_or_are_refused():
    assert (probe.facts(np.int16(2)).dtype, probe.facts(np.True_).shape) == ("int16", [])
    for scalar in np.datetime64("2020-01-01"), np.timedelta64(1, "s"), np.longdouble(1), np.str_("a"), np.void(b"ab"):
        with pytest.raises(TypeError, match="dtype that DLPack has"):
            probe.facts(scalar)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: np.asarray(a)[::1], np.lib.stride_tricks.as_strided])
def test_a_map_cannot_be_closed_under_a_kept_handle(tmp_path, view):
    array = np.memmap(tmp_path / "map", "f4", "w+", shape=3)
    held = probe.Held(view(array))
    with pytest.raises(BufferError):
        array._mmap.close()
    assert held.read() == ([3], [0, 0, 0])
    del held
    array._mmap.close()


@pytest.mark.parametrize("convert", ["probe.Tensor.to_numpy", "np.asarray", *["np.from_dlpack" for _ in FROM_DLPACK]])
def test_passing_each_result_back_in_keeps_no_chain(isolated, convert):
    isolated(f"""
        import sys, numpy as np
        for x in np.zeros(4, "f4"), probe.arange(4).to_numpy():
            for step in range(100_000):
                x = {convert}(probe.ops.bump(x))
                if step == 1000:
                    blocks = sys.getallocatedblocks()
            assert x[0] == 100_000 and sys.getallocatedblocks() < blocks + 1000
    """)
