"""PyArrow, tvm-ffi, ml_dtypes and Pillow, and several frameworks at once."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import probe
import pyarrow as pa
import pytest
import torch
import tvm_ffi
from PIL import Image

FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]


def test_mutable_views_refuse_what_must_not_be_written():
    with pytest.raises(BufferError, match="overlap"):
        probe.number(torch.ones(1).expand(4))
    for immutable in jnp.ones(4, "f4"), jnp.ones(4, "f4").__dlpack__():
        with pytest.raises(BufferError, match="read-only"):
            probe.number(immutable)
    array = np.zeros(4, "f4")
    with pytest.raises(BufferError, match="already borrowed"):
        probe.assign(torch.from_numpy(array), array)
    shared = probe.arange(4, False)
    with contextlib.suppress(BufferError):  # Older versions of torch get a copy.
        probe.number(torch.from_dlpack(shared)[1:])
    assert probe.view(shared) == [0, 1, 2, 3]


def test_candles_f8_is_448_everywhere():
    tensor = probe.candle_f8(448)
    in_jax = tensor.to_jax() if jax.__version_info__ >= (0, 10) else jnp.asarray(tensor)
    assert tensor.to_torch().float().item() == in_jax.astype("f4").item() == float(tensor.to_numpy()[0]) == 448


@pytest.mark.parametrize("name", ["bfloat16"] + [f"float8_{kind}" for kind in FLOAT8])
def test_every_value_of_ml_dtypes_comes_in_casts_and_goes_back(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    array = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)[::-1]
    assert probe.facts(array).dtype == name
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(probe.values(array), array.astype("f8"))
    for back in probe.identity(array).to_numpy(), np.asarray(probe.identity(array)):
        assert back.dtype == dtype and back.ctypes.data == array.ctypes.data and back.strides == array.strides


def test_four_bit_floats_pass_through_as_each_framework_counts_them():
    pairs = torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert probe.facts(pairs).dtype == "float4_e2m1fn_x2"
    assert probe.copy(pairs).to_torch().view(torch.uint8).tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError):
        probe.identity(pairs).to_numpy()


def test_pillow_takes_an_image_in_any_layout():
    pixels = np.arange(24, dtype="u1").reshape(2, 4, 3)
    for view in pixels, pixels[::-1, :, ::-1], pixels[..., 0]:
        np.testing.assert_array_equal(Image.fromarray(probe.identity(view)), view)


def test_pyarrow_is_read_only_and_has_no_nulls():
    column = pa.array([0, 1, 2, 3], pa.float32())[1:]
    assert probe.view(column) == [1, 2, 3] and not probe.facts(column).writable
    with pytest.raises(TypeError, match="null"):
        probe.view(pa.array([1, None], pa.float32()))


def test_tvm_ffi_calls_take_our_object(live):
    result = tvm_ffi.get_global_func("testing.echo")(probe.arange(3))
    assert probe.view(result) == [0, 1, 2]
    del result
    assert live() == 0


def test_framework_exchanges_leave_references_flat(live, eventually):
    tensor, grad, array = torch.ones(4), torch.ones(4, requires_grad=True), jnp.ones(4, "f4")
    watched = [tensor, tensor.untyped_storage(), grad, array]
    references = list(map(sys.getrefcount, watched))
    for _ in range(20_000):
        probe.identity(tensor).to_torch(), probe.arange(4).to_torch(), probe.view(array)
        with pytest.raises(BufferError):
            probe.view(grad)
    assert eventually(lambda: list(map(sys.getrefcount, watched)) == references) and live() == 0


def test_ml_dtypes_scalars_and_padded_floats_come_in():
    assert (probe.facts(ml_dtypes.bfloat16(2)).shape, probe.values(ml_dtypes.bfloat16(2))) == ([], [2])
    padded = np.array([0.5, 1, 6], ml_dtypes.float4_e2m1fn)[::-1]
    back = probe.identity(padded).to_numpy()
    assert (back.dtype, back.ctypes.data, back.tolist()) == (padded.dtype, padded.ctypes.data, [6, 1, 0.5])
    assert probe.copy(padded).to_numpy().tolist() == [6, 1, 0.5]
