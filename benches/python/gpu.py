"""Whole ops and hand-overs on a real GPU, beside the frameworks' own and a trip through the host."""

import os
import timeit
from collections.abc import Callable

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import cupy
import dlbridge_cuda as example
import jax.numpy as jnp
import probe
import torch
from probe import cuda


def microseconds(call: Callable[[], object], number: int) -> float:
    call()
    return float(min(timeit.repeat(call, setup=cuda.flush, number=number, repeat=9))) / number * 1e6


def measure(count: int) -> dict[str, float]:
    x, c, j = torch.ones(count, device="cuda"), cupy.ones(count, "f4"), jnp.ones(count, "f4")
    ours, in_candle = probe.through_candle(x), cuda.InCandle(x)
    hand_overs: dict[str, Callable[[], object]] = {
        "torch.from_dlpack(cupy_array)": lambda: torch.from_dlpack(c),
        "cupy.from_dlpack(torch_tensor)": lambda: cupy.from_dlpack(x),
        "jnp.from_dlpack(cupy_array)": lambda: jnp.from_dlpack(c),
        "jax_array.__dlpack__(stream=1)": lambda: j.__dlpack__(stream=1),
        "Whole op, torch: its own x * 2": lambda: x * 2,
        "Whole op, torch: ours": lambda: example.scale(x, 2),
        "Whole op, CuPy: its own x * 2": lambda: c * 2,
        "Whole op, CuPy: ours": lambda: example.scale(c, 2),
        "torch to a view on its own stream": lambda: cuda.view_at_home(x),
        "CuPy to a view on its own stream": lambda: cuda.view_at_home(c),
        "cupy_array.__dlpack__(stream=-1)": lambda: c.__dlpack__(stream=-1),
        "torch to a handle": lambda: probe.identity(x),
        "torch to a view on another stream": lambda: cuda.view(x),
        "CuPy to a handle": lambda: probe.identity(c),
        "CuPy to a view on another stream": lambda: cuda.view(c),
        "JAX to a handle": lambda: probe.identity(j),
        "Candle to a Python object": in_candle.export,
        "Candle to CuPy": lambda: cupy.from_dlpack(in_candle.export()),
        "Our object to torch, to_torch()": ours.to_torch,
        "Our object to torch, from_dlpack": lambda: torch.from_dlpack(ours),
        "Our object to JAX, to_jax()": lambda: ours.to_jax(copy=False),
    }
    times = {name: microseconds(call, 500) for name, call in hand_overs.items()}
    return times | {"torch to CuPy through the host": microseconds(lambda: cupy.asarray(x.cpu().numpy()), 5)}


if __name__ == "__main__":
    for where, stream in ("default", torch.cuda.default_stream), ("a side", torch.cuda.Stream):
        with torch.cuda.stream(stream()):
            small, large = measure(16), measure(1 << 24)
        print(
            f"\n{torch.cuda.get_device_name()}, torch on {where} stream: microseconds for 16 elements, and for 64 MiB"
        )
        for name in small:
            print(f"{name:40} {small[name]:9.2f} {large[name]:9.2f}")
