"""The CUDA driver through ctypes, simulated or real."""

import ctypes as c
import pathlib

library = c.CDLL("libcuda.so.1")
SIMULATED = hasattr(library, "sim_faults")
P, LEGACY, PER_THREAD = c.c_void_p, 1, 2


def call(name, *arguments):
    arguments = [P(argument) if isinstance(argument, int) else argument for argument in arguments]
    assert getattr(library, name)(*arguments) == 0, name


def make(name, *arguments):
    out = P()
    call(name, c.byref(out), *arguments)
    return out.value


call("cuInit", 0)
call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
kernels = make("cuModuleLoadData", (pathlib.Path(__file__).parents[1] / "cuda/kernels.ptx").read_bytes())
spin = make("cuModuleGetFunction", kernels, b"spin")


def stream():
    return make("cuStreamCreate", 1)


def stall(on):
    call("cuLaunchKernel", spin, 1, 1, 1, 1, 1, 1, 0, on, None, None)


def is_busy(on):
    return library.cuStreamQuery(P(on)) != 0


def upload(values):
    address, on = make("cuMemAlloc_v2", 4 * len(values)), stream()
    call("cuMemcpyHtoDAsync_v2", address, (c.c_float * len(values))(*values), 4 * len(values), on)
    call("cuStreamSynchronize", on)
    return address


def pending(values, on):
    """Memory that will hold `values` once slow work on the stream is done."""
    source, address = upload(values), upload([0] * len(values))
    stall(on)
    call("cuMemcpyDtoDAsync_v2", address, source, 4 * len(values), on)
    return address


def read(address, count, on):
    values = (c.c_float * count)()
    call("cuMemcpyDtoHAsync_v2", values, address, 4 * count, on)
    call("cuStreamSynchronize", on)
    return list(values)


def take_calls():
    """The simulator's count of allocations, copies, host waits, event records and stream waits, since the last call."""
    counts = (c.c_int64 * 5)()
    library.sim_take_calls(counts)
    return list(counts)
