"""`ArrayLike` arguments: what they convert, and what they refuse."""

import collections
import fractions

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import probe
import pyarrow as pa
import pytest
import torch
from PIL import Image
from probe import ops


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2])


CONVERTIBLE = [
    [1, 2.0],
    (np.int8(1), np.float64(2)),
    range(1, 3),
    np.int64([2, 1])[::-1],
    np.array([1, 2], ">f4"),
    np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), "f4", offset=1),
    np.array([(1, 0), (2, 0)], "f4,u1")["f0"],
    np.array([1, 2], ml_dtypes.bfloat16),
    np.ma.array([1, 2], mask=False),
    torch.tensor([1, 2], dtype=torch.bfloat16),
    jnp.array([1, 2]),
    pa.array([1, 2]),
    pd.Series([1, 2]),
    pd.DataFrame({"a": [1], "b": [2.0]}),
    Image.fromarray(np.uint8([[1, 2]])),
    OnlyArray(),
    memoryview(np.array([1, 2], ">f8")),
    collections.deque([True, np.float16(2)]),
    [np.float32(1), np.float32(2)],
    [torch.tensor(1), fractions.Fraction(2)],
    np.array([1, 2.0], object),
    pa.chunked_array([[1], [2]]),
    pa.table({"a": [True], "b": [2.0]}),
    pd.Series([1, 2], ["null_count", "columns"]),
    pd.Series([1, 2], dtype="Int8"),
]


@pytest.mark.parametrize("x", CONVERTIBLE, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_an_array_like_converts(x, dtype):
    result = ops.converted(x, dtype)
    assert (result.dtype, probe.values(result)) == (dtype, [1, 2])


def test_an_array_like_shares_when_it_can_and_takes_scalars():
    for x in np.ones((2, 3), "f4").T, torch.ones(2), jnp.ones(2, "f4"):
        assert probe.facts(ops.converted(x, "float32")).address == probe.facts(x).address
    for scalar in 3, 3.0, np.int8(3), np.float64(3):
        assert ops.converted(scalar, "int32").shape == () and int(ops.converted(scalar, "int32")) == 3
    assert ops.converted([], "int32").shape == (0,) and int(ops.converted(2**64 - 1, "uint64")) == 2**64 - 1
    assert ops.converted([2**53 + 1, 2], "int64").to_numpy().tolist() == [2**53 + 1, 2]
    assert ops.converted([2**63 + 1, 2], "uint64").to_numpy().tolist() == [2**63 + 1, 2]
    assert np.isnan(ops.converted(pd.Series([1, np.nan]), "float32").to_numpy()[1])
    assert float(ops.converted(10**30, "float64")) == 1e30
    assert probe.view_bool(ops.converted([0, 1], "bool")) == [False, True]


def test_plain_lists_give_what_numpy_would():
    rng = np.random.default_rng(0)
    numbers = [0, -1, 2.5, -0.0, 255, 2**24 + 1, 2**53 + 1, -(2**63), 2**63, 1e300, float("nan"), True, np.float32(1)]

    class Other(list):
        pass

    def nest(shape, pool):
        if not shape:
            return pool[rng.integers(len(pool))]
        return [list, tuple][rng.integers(2)](nest(shape[1:], pool) for _ in range(shape[0] + (rng.random() < 0.05)))

    def outcome(x, dtype):
        try:
            result = ops.converted(x, dtype)
        except (OverflowError, TypeError, ValueError):
            return None
        return result.shape, result.tobytes()

    for _ in range(400):
        pool = [numbers[i] for i in rng.integers(len(numbers), size=2)]
        x = nest(rng.integers(0, 4, rng.integers(1, 4)).tolist(), pool)
        for dtype in "bool", "uint8", "int64", "float32", "float64":
            assert outcome(x, dtype) == outcome(Other(x), dtype), (x, dtype)


def test_lists_that_repeat_each_other_are_refused_quickly():
    doubled, endless = [1.0], []
    for _ in range(60):
        doubled = [doubled, doubled]
    endless.append(endless)
    for x, error in (doubled, MemoryError), ([[1.0], doubled], ValueError), (endless, ValueError):
        with pytest.raises(error):
            ops.converted(x, "float32")


class MaskedBehindArray:
    def __array__(self, dtype=None, copy=None):
        return np.ma.array([1, 2], mask=[0, 1])


LOSSY = [
    (collections.deque([np.ma.array([1, 2], mask=[0, 1])]), "float32"),
    ([MaskedBehindArray()], "float32"),
    (np.ma.array([1, 2], ">f4", mask=[0, 1]), "float32"),
    (np.ma.array([1, 2], object, mask=[0, 1]), "float32"),
    ([np.timedelta64(5, "s"), 1.5], "float64"),
    ([np.timedelta64(5, "s")], "int64"),
    ([torch.ones((), requires_grad=True)], "float32"),
    (pa.table({"a": [1, None]}), "float32"),
    (pa.array([[1, None]]), "float32"),
    (pd.Series([[1.0, None]], dtype=pd.ArrowDtype(pa.list_(pa.float64()))), "float32"),
    (pa.array([1], pa.date32()), "int64"),
    (pd.DataFrame({"a": pd.to_datetime([1]), "b": [1.0]}), "float64"),
    (fractions.Fraction(1, 2), "int32"),
    (np.uint8([0] * 100_000 + [2]), "bool"),
    ("12", "uint8"),
    (["1"], "float32"),
    (None, "float32"),
    ([1, None], "float32"),
    ({"a": 1}, "float32"),
    ([[1], [1, 2]], "float32"),
    (np.ma.array([1, 2], mask=[0, 1]), "float32"),
    ([np.ma.array([1, 2], mask=[0, 1])], "float32"),
    (pa.array([1, None]), "float32"),
    (pd.Series([1, None], dtype="Int64"), "float32"),
    ([1j], "float32"),
    (np.ones(1, "c8"), "float32"),
    ([256], "uint8"),
    ([-1], "uint64"),
    ([2**70], "int64"),
    ([1.5], "int32"),
    (np.array(1.5, object), "int32"),
    ([float("nan")], "int32"),
    ([2], "bool"),
    ([1e300], "float32"),
    ([70000], "float16"),
    (np.zeros(1, "M8[s]"), "int64"),
    (torch.ones(1, requires_grad=True), "float32"),
]


@pytest.mark.parametrize(("x", "dtype"), LOSSY, ids=lambda x: x if isinstance(x, str) else type(x).__name__)
def test_an_array_like_refuses_what_would_lose_its_meaning(x, dtype):
    with pytest.raises((TypeError, ValueError, OverflowError, BufferError)):
        ops.converted(x, dtype)


def test_frame_columns_are_converted_separately():
    frame = pd.DataFrame({"a": [2**53 + 1, 3], "b": [1.0, 2.0]})
    assert ops.converted(frame, "int64").to_numpy().tolist() == [[2**53 + 1, 1], [3, 2]]
    assert ops.converted(frame[[]], "int64").shape == (2, 0)


def test_result_for_list_is_numpy_array():
    assert (ops.doubled([1, 2]) * 2).tolist() == [4, 8] and type(ops.doubled(3)) is np.ndarray


def test_result_becomes_pandas_column():
    assert pd.Series(probe.arange(3)).tolist() == [0, 1, 2]


def test_conversion_to_bool_needs_only_result_size(isolated):
    isolated("""
        import resource, numpy as np
        x = np.ones(100 << 20, "u1")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        probe.ops.converted(x, "bool")
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 130 << 10
    """)
