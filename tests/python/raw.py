"""A DLPack producer and consumer in ctypes, independent of any framework."""

import ctypes as c


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Legacy(c.Structure):
    _fields_ = [("tensor", Tensor), ("context", c.c_void_p), ("deleter", Deleter)]
    fresh, used = b"dltensor", b"used_dltensor"
    flags = None


class Versioned(c.Structure):
    _fields_ = [
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    ]
    fresh, used = b"dltensor_versioned", b"used_dltensor_versioned"


Out = c.POINTER(c.c_void_p)
SetError = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p, c.c_char_p)
Allocate = c.CFUNCTYPE(c.c_int, c.POINTER(Tensor), Out, c.c_void_p, SetError)
Describe = c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(Tensor))
FromObject = c.PYFUNCTYPE(c.c_int, c.py_object, Out)
ToObject = c.PYFUNCTYPE(c.c_int, c.c_void_p, c.POINTER(c.py_object))
WorkStream = c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, Out)


class Table(c.Structure):
    _fields_ = [
        ("version", c.c_uint32 * 2),
        ("previous", c.c_void_p),
        ("allocate", Allocate),
        ("from_object", FromObject),
        ("to_object", ToObject),
        ("describe", Describe),
        ("work_stream", WorkStream),
    ]
    name = b"dlpack_exchange_api"

    @classmethod
    def of(cls, kind):
        return cls.from_address(get_pointer(kind.__dlpack_c_exchange_api__, cls.name))


new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))
get_name = c.PYFUNCTYPE(c.c_char_p, c.py_object)(("PyCapsule_GetName", c.pythonapi))
set_name = c.PYFUNCTYPE(c.c_int, c.py_object, c.c_char_p)(("PyCapsule_SetName", c.pythonapi))
get_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))

LIVE = {}


@Deleter
def delete(address):
    LIVE.pop(address)[0].deleted += 1


class Producer:
    """Float32 values under any header. It records its calls and counts its deleter's."""

    def __init__(self, values=(0, 1, 2, 3), shape=None, strides=None, *, device=(1, 0), flags=0, **fields):
        self.values = (c.c_float * len(values))(*values)
        self.shape, self.strides = [len(values)] if shape is None else shape, strides
        self.device, self.flags, self.fields = device, flags, fields
        self.calls, self.deleted = [], 0

    def managed(self, kind):
        shape, strides = (dims and (c.c_int64 * len(dims))(*dims) or None for dims in (self.shape, self.strides))
        fields = dict(data=c.addressof(self.values), ndim=len(self.shape), code=2, bits=32, lanes=1) | self.fields
        managed = kind(tensor=Tensor(device=self.device, shape=shape, strides=strides, **fields), deleter=delete)
        if kind is Versioned:
            managed.version, managed.flags = (1, 3), self.flags
        LIVE[c.addressof(managed)] = (self, managed, shape, strides)
        return c.addressof(managed)

    def capsule(self, kind):
        return new_capsule(self.managed(kind), kind.fresh, None)

    def __dlpack__(self, **arguments):
        self.calls.append(arguments)
        return self.capsule(Versioned if arguments.get("max_version") else Legacy)

    def __dlpack_device__(self):
        return self.device


class OldProducer(Producer):
    def __dlpack__(self, stream="not given"):
        return super().__dlpack__(stream=stream)


@FromObject
def from_object(producer, out):
    producer.calls.append("table")
    out[0] = producer.managed(Versioned)
    return 0


@WorkStream
def work_stream(kind, ordinal, out):
    out[0] = TableProducer.stream
    return 0


class TableProducer(Producer):
    stream = None
    older = Table(version=(1, 3), from_object=from_object, work_stream=work_stream)
    table = Table(version=(2, 0), previous=c.addressof(older))
    __dlpack_c_exchange_api__ = new_capsule(c.addressof(table), Table.name, None)


class Consumer:
    """Takes a capsule, and calls the deleter without the GIL when the `with` block ends."""

    def __init__(self, capsule):
        kind = Versioned if get_name(capsule) == Versioned.fresh else Legacy
        self.managed = kind.from_address(get_pointer(capsule, kind.fresh))
        set_name(capsule, kind.used)
        self.tensor, self.flags = self.managed.tensor, self.managed.flags
        self.address = (self.tensor.data or 0) + self.tensor.byte_offset

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.managed.deleter(c.addressof(self.managed))

    def floats(self):
        return [c.c_float.from_address(self.address + 4 * offset).value for offset in self.offsets()]

    def offsets(self):
        offsets = [0]
        for axis in range(self.tensor.ndim):
            offsets = [at + i * self.tensor.strides[axis] for at in offsets for i in range(self.tensor.shape[axis])]
        return offsets
