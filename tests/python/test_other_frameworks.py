"""TensorFlow, MLX, Paddle and ONNX Runtime, as producers and as consumers."""

import itertools
import random
import sys

import ml_dtypes
import mlx.core as mx
import numpy as np
import onnxruntime as ort
import paddle
import probe
import pytest
import tensorflow as tf
from conftest import get_resident_bytes, load_second_extension
from probe import ops

DTYPES = [np.dtype(code) for code in "?bBhHiIlLefdFD"] + [np.dtype(ml_dtypes.bfloat16)]
LAYOUTS = {
    "row-major": lambda a: a,
    "0-d": lambda a: a[0, 0, ...],
    "transposed": lambda a: a.T,
    "offset": lambda a: a[1:],
    "stepped": lambda a: a[:, ::2],
    "reversed": lambda a: a[::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], (2, 6)),
    "empty": lambda a: a[:0],
}
# Each creates a tensor from a NumPy array, and reads one as lists, with no help from the extension.
FRAMEWORKS = {
    "TensorFlow": (tf.constant, lambda x: x.numpy().tolist()),
    "MLX": (mx.array, lambda x: x.tolist()),
    "Paddle": (paddle.to_tensor, lambda x: (x.astype("float32") if x.dtype == paddle.bfloat16 else x).tolist()),
    "ONNX Runtime": (ort.OrtValue.ortvalue_from_numpy, lambda x: x.numpy().tolist()),
}
MISSING_DTYPES = {("MLX", "complex128"), ("ONNX Runtime", "complex64"), ("ONNX Runtime", "complex128")}
each_framework = pytest.mark.parametrize("name", FRAMEWORKS)


@each_framework
def test_result_of_any_dtype_and_layout_has_framework_type(name):
    create, read = FRAMEWORKS[name]
    x = create(np.ones(2, "f4"))
    for dtype, layout in itertools.product(DTYPES, LAYOUTS):
        expected = LAYOUTS[layout]((np.arange(24) % 7).reshape(4, 6).astype(dtype))
        if (name, dtype.name) in MISSING_DTYPES:
            with pytest.raises(TypeError, match=f"{name} has no {dtype}"):
                ops.like(x, expected)
            continue
        for source in expected, probe.copy(expected), ops.transposed(probe.copy(expected.T)):
            result = ops.like(x, source)
            assert type(result) is type(x), (dtype, layout)
            imported = probe.identity(result).to_numpy()
            assert (imported.dtype, imported.shape, imported.tobytes()) == (dtype, expected.shape, expected.tobytes())
            # ONNX Runtime cannot give bfloat16 to NumPy.
            assert (name, dtype.name) == ("ONNX Runtime", "bfloat16") or read(result) == expected.tolist()


@each_framework
def test_views_of_argument_have_its_values(name):
    (create, read), source = FRAMEWORKS[name], np.arange(24, dtype="f4").reshape(4, 6)
    x = create(source)
    assert read(ops.same(x)) == source.tolist() and read(ops.transposed(x)) == source.T.tolist()
    assert read(ops.sliced(ops.sliced(x, 1, 1, "float32"), 1, 2, "float32")) == source[2::2].tolist()
    assert read(ops.sliced(x, 0, -1, "int32")) == source[::-1].view("i4").tolist()


@pytest.mark.parametrize("x", [mx.arange(6.0).reshape(2, 3), paddle.arange(6.0).reshape([2, 3])], ids=["MLX", "Paddle"])
def test_strided_argument_has_its_values(x):
    assert probe.view(x.T) == [0, 3, 1, 4, 2, 5] and probe.view(x[1:, ::2]) == [3, 5]


def test_random_chains_keep_values_and_memory_flat(tmp_path):
    extensions, rng = [probe, load_second_extension(tmp_path)], random.Random(0)
    examples = [create(np.ones(1, "f4")) for create, _ in FRAMEWORKS.values()] + [np.ones(1), probe.arange(1)]
    x = expected = np.arange(6, dtype="f4").reshape(2, 3)
    for step in range(12_000):
        extension = rng.choice(extensions).ops
        x, expected = rng.choice(
            [
                lambda e, x, y: (e.same(x), y),
                lambda e, x, y: (e.transposed(x), y.T),
                lambda e, x, y: (e.like(rng.choice(examples), x), y),
            ]
        )(extension, x, expected)
        if step == 4000:
            memory, blocks = get_resident_bytes(), sys.getallocatedblocks()
    assert get_resident_bytes() < memory + 2e6 and sys.getallocatedblocks() < blocks + 1000
    assert probe.view(x) == expected.flatten().tolist()


def test_tensorflow_refuses_dtypes_that_would_abort():
    for x in tf.Variable(1.0).handle, tf.constant("text"), tf.constant([1], tf.qint8):
        with pytest.raises(TypeError, match="dtype that DLPack has"):
            probe.identity(x)


def test_tensorflow_variable_is_read():
    assert (ops.negative(tf.Variable([1.0])) + 1).numpy().tolist() == [0]


def test_tensorflow_refuses_watched_tensor():
    x = tf.ones(2)
    with tf.GradientTape() as tape:
        assert probe.view(x) == [1, 1]
        tape.watch(x)
        with pytest.raises(BufferError, match="stop_gradient"):
            probe.view(x * 2)
        assert probe.view(tf.stop_gradient(x)) == [1, 1]
    with tf.autodiff.ForwardAccumulator(x, x), pytest.raises(BufferError):
        probe.view(x)


def test_tensorflow_graph_tensor_names_remedy():
    with pytest.raises(TypeError, match="tf.numpy_function"):
        tf.function(lambda x: ops.negative(x), autograph=False)(tf.ones(1))
    call = tf.function(lambda x: tf.numpy_function(ops.negative, [x], x.dtype), autograph=False)
    assert call(tf.ones(1)).numpy().tolist() == [-1]


def test_tensorflow_takes_misaligned_object():
    capsule = probe.identity(probe.arange(4).to_numpy()[1:]).__dlpack__()
    assert (tf.experimental.dlpack.from_dlpack(capsule) + 1).numpy().tolist() == [2, 3, 4]


def test_mlx_keeps_float64():
    assert ops.same(mx.array(np.float64([1e300]), mx.float64)).tolist() == [1e300]


def test_mlx_refuses_traced_array():
    constant = mx.ones(2)
    with pytest.raises(BufferError, match="differentiating"):
        mx.grad(lambda x: ops.negative(x).sum())(constant)
    gradient = mx.grad(lambda x: (x * ops.negative(constant) + ops.negative(mx.array(np.array(x)))).sum())(mx.ones(2))
    assert gradient.tolist() == [-1, -1]


def test_paddle_refuses_tensor_that_needs_gradient():
    weight = paddle.nn.Linear(2, 2).weight
    with pytest.raises(BufferError, match="needs a gradient"):
        ops.negative(weight)
    with paddle.no_grad():
        assert paddle.nn.functional.relu(ops.negative(weight)).tolist() == (-weight).clip(0).tolist()


@pytest.mark.parametrize("write", [probe.number, ops.zero_detached, lambda x: ops.transposed(x).zero_()])
def test_paddle_notices_write_to_saved_tensor(write):
    x = paddle.ones([2, 2])
    loss = (paddle.nn.Linear(2, 2).weight * x).sum()
    write(x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_paddle_refuses_sparse_gradient():
    embedding = paddle.nn.Embedding(4, 2, sparse=True)
    embedding(paddle.to_tensor([1])).sum().backward()
    for call in probe.identity, ops.doubled:
        with pytest.raises(BufferError, match="sparse"):
            call(embedding.weight.grad)


def test_list_of_paddle_bfloat16_keeps_values():
    assert ops.doubled([paddle.to_tensor(value, "bfloat16") for value in (1.5, 2)]).tolist() == [3, 4]


def test_onnxruntime_value_outlives_its_object():
    kept = probe.Held(ort.OrtValue.ortvalue_from_numpy(np.ones(10_000_000, "f4")[:]))
    assert kept.read()[1][-1] == 1
