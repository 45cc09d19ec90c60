"""Times a small op with TensorFlow, MLX, Paddle and ONNX Runtime, beside a `from_dlpack` round trip through NumPy."""

import json
import timeit
from collections.abc import Callable
from typing import Any

import contest
import mlx.core as mx
import numpy as np
import onnxruntime as ort
import paddle
import tensorflow as tf


def negate_aligned(x: Any) -> Any:
    """TensorFlow aborts on data that is not at a 64-byte boundary."""
    source = np.from_dlpack(x)
    buffer = np.empty(source.size + 16, "f4")
    start = -buffer.__array_interface__["data"][0] % 64 // 4
    return np.negative(source, out=buffer[start : start + source.size].reshape(source.shape))


def measure_nanoseconds(call: Callable[[Any], object], x: object) -> float:
    return min(timeit.repeat(lambda: call(x), number=300, repeat=10)) / 300 * 1e9


def main() -> None:
    values = np.ones((13, 7), "f4")
    cases: list[tuple[str, object, Callable[[Any], object]]] = [
        (
            "TensorFlow",
            tf.constant(values),
            lambda x: tf.experimental.dlpack.from_dlpack(negate_aligned(x).__dlpack__()),
        ),
        ("MLX", mx.array(values), lambda x: mx.from_dlpack(np.negative(np.from_dlpack(x)))),
        ("Paddle", paddle.to_tensor(values), lambda x: paddle.from_dlpack(np.negative(np.from_dlpack(x)))),
        (
            "ONNX Runtime",
            ort.OrtValue.ortvalue_from_numpy(values),
            lambda x: ort.OrtValue.from_dlpack(np.negative(np.from_dlpack(x))),
        ),
    ]
    for name, x, round_trip in cases:
        calls = {"dlbridge": contest.negative_any, "`from_dlpack` and NumPy": round_trip}
        times = {contender: measure_nanoseconds(call, x) for contender, call in calls.items()}
        print(json.dumps(["op", f"{name}, 13x7", times]), flush=True)


if __name__ == "__main__":
    main()
