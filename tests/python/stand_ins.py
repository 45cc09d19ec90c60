"""As much of torch and CuPy as the crate uses on CUDA, for the simulated driver, on which neither runs.

Each keeps its memory for good, as a pool does, and works on the stream in its `current`.
"""

import contextlib
import ctypes as c
import sys
import types

import driver
import raw


def module(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


class Array(raw.Producer):
    current = None

    def __init__(self, address=None, shape=(4,), **fields):
        super().__init__(device=(2, 0), data=address, shape=list(shape), **fields)
        self.address = address

    def tolist(self):
        return driver.read(self.address, 4, self.current)


def torch():
    class Storage:
        def __init__(self, address=0):
            self.address = address

        def data_ptr(self):
            return self.address

        def __len__(self):
            return 16

    @raw.Describe
    def describe(tensor, out):
        out[0] = raw.Versioned.from_address(tensor.managed(raw.Versioned)).tensor
        return 0

    @raw.ToObject
    def to_object(managed, out):
        tensor = Tensor(raw.Versioned.from_address(managed).tensor.data)
        c.pythonapi.Py_IncRef(result := c.py_object(tensor))
        out[0] = result
        return 0

    @raw.Allocate
    def allocate(prototype, out, context, set_error):
        out[0] = Tensor(Tensor.pool.pop()).managed(raw.Versioned)
        return 0

    @raw.WorkStream
    def work_stream(kind, ordinal, out):
        out[0] = Tensor.current
        return 0

    class Tensor(Array):
        current, pool, requires_grad = driver.stream(), [driver.upload([0] * 4) for _ in range(4)], False
        table = raw.Table((1, 3), None, allocate, raw.from_object, to_object, describe, work_stream)
        __dlpack_c_exchange_api__ = raw.new_capsule(c.addressof(table), raw.Table.name, None)
        is_neg = is_conj = staticmethod(lambda: False)

        def detach(self):
            return self

        def untyped_storage(self):
            return Storage(self.address)

    def current_stream(ordinal):
        return types.SimpleNamespace(cuda_stream=Tensor.current, stream_id=3)

    module("torch.cuda", current_stream=current_stream, _initialized=True)
    module("torch.autograd.graph", increment_version=lambda tensors: None)
    module("torch.autograd.forward_ad", _current_level=-1)
    scopes = ["DisableTorchFunction", "DisableTorchFunctionSubclass", "_DisableTorchDispatch", "_DisableFuncTorch"]
    core = types.SimpleNamespace(**dict.fromkeys(scopes, contextlib.nullcontext))
    module("torch", Tensor=Tensor, UntypedStorage=Storage, nn=types.SimpleNamespace(Parameter=None), _C=core)
    return Tensor


def cupy():
    class Stream:
        ptr = driver.stream()

    class ndarray(Array):
        current, pool = Stream.ptr, [driver.upload([0] * 4) for _ in range(4)]

    def from_dlpack(tensor):
        return ndarray(raw.Consumer(tensor.__dlpack__(stream=Stream.ptr, max_version=(1, 0))).address)

    def empty(size, dtype):
        return ndarray(ndarray.pool.pop(), [size], code=1, bits=8)

    module("cupy.cuda", Stream=Stream, get_current_stream=lambda ordinal: Stream())
    module("cupy", ndarray=ndarray, from_dlpack=from_dlpack, empty=empty)
    return ndarray
