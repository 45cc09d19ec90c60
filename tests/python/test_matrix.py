"""Every producer, consumer, dtype and layout. The manual's table of what shares comes from here."""

import collections
import itertools
import os
import pathlib
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import probe
import pyarrow as pa
import torch
import tvm_ffi

DTYPES = [np.dtype(code) for code in "?bBhHiIlLefdFD"] + [
    np.dtype(ml_dtypes.bfloat16),
    np.dtype(ml_dtypes.float8_e4m3fn),
]
LAYOUTS = {
    "row-major": lambda a: a,
    "1-d": lambda a: a.reshape(-1),
    "0-d": lambda a: a[0, 0, ...],
    "transposed": lambda a: a.T,
    "offset": lambda a: a[1:],
    "stepped": lambda a: a[:, ::2],
    "reversed": lambda a: a[::-1],
    "broadcast": lambda a: np.lib.stride_tricks.as_strided(a, (2, 6), (0, a.itemsize)),
    "empty": lambda a: a[:0],
}


def aligned(dtype):
    room = np.zeros(24 * dtype.itemsize + 64, "u1")
    array = room[-room.ctypes.data % 64 :][: 24 * dtype.itemsize].view(dtype).reshape(4, 6)
    array[...] = (np.arange(24) % 7).reshape(4, 6).astype(dtype)
    return array


def own(dtype):
    return dtype.isbuiltin == 1


def in_torch(a):
    if min(a.strides, default=0) >= 0:
        return (
            torch.from_numpy(a)
            if own(a.dtype)
            else torch.from_numpy(a.view(f"u{a.itemsize}")).view(getattr(torch, a.dtype.name))
        )


def read_only(a):
    a.flags.writeable = False
    return a


def in_arrow(a):
    if a.ndim == 1 and a.dtype.kind in "iuf" and own(a.dtype):
        return pa.array(a)


# Each makes its own tensor of a NumPy array, or None if it has no such tensor.
PRODUCERS = {
    "NumPy": lambda a: a,
    "NumPy, read-only": read_only,
    "torch": in_torch,
    "JAX": jnp.array,
    "PyArrow": in_arrow,
    "tvm-ffi": lambda a: None if in_torch(a) is None else tvm_ffi.from_dlpack(in_torch(a)),
    "memoryview": lambda a: memoryview(a) if own(a.dtype) else None,
}


def numpy_facts(a):
    return a.ctypes.data, a


def torch_facts(x):
    names = {torch.bfloat16: ml_dtypes.bfloat16, torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn}
    return x.data_ptr(), x.float().numpy().astype(names[x.dtype]) if x.dtype in names else x.numpy()


def jax_facts(x):
    return x.unsafe_buffer_pointer(), np.asarray(x)


def arrow_facts(x):
    return x.buffers()[1].address, x.to_numpy()


# Each gives the address and the values, as that framework sees them.
CONSUMERS = {
    "`to_numpy()`": lambda x: numpy_facts(x.to_numpy()),
    "`np.asarray`": lambda x: numpy_facts(np.asarray(x)),
    "`np.array`": lambda x: numpy_facts(np.array(x)),
    "`np.from_dlpack`": lambda x: numpy_facts(np.from_dlpack(x)),
    "`to_torch()`": lambda x: torch_facts(x.to_torch()),
    "`torch.from_dlpack`": lambda x: torch_facts(torch.from_dlpack(x)),
    "`torch.asarray`": lambda x: torch_facts(torch.asarray(x)),
    "`torch.as_tensor`": lambda x: torch_facts(torch.as_tensor(x)),
    "`torch.tensor`": lambda x: torch_facts(torch.tensor(x)),
    "`to_jax()`": lambda x: jax_facts(x.to_jax()),
    "`jnp.from_dlpack`": lambda x: jax_facts(jnp.from_dlpack(x)),
    "`jnp.asarray`": lambda x: jax_facts(jnp.asarray(x)),
    "`jnp.array`": lambda x: jax_facts(jnp.array(x)),
    "`tvm_ffi.from_dlpack`": lambda x: torch_facts(torch.from_dlpack(tvm_ffi.from_dlpack(x))),
    "`pa.Array.from_dlpack`": lambda x: arrow_facts(pa.Array.from_dlpack(x)),
}


def may_refuse(consumer, dtype, facts):
    """The consumers' own limits. Anything else must work."""
    return (
        (consumer == "`np.from_dlpack`" and not own(dtype))
        or (consumer.startswith(("`torch.", "`tvm_ffi.")) and min(facts.strides, default=0) < 0)
        or (
            consumer == "`pa.Array.from_dlpack`" and (facts.strides != [1] or dtype.kind not in "iuf" or not own(dtype))
        )
    )


def may_refuse_in_this_version(consumer, dtype, facts):
    is_float8 = dtype.name.startswith("float8")
    is_dense = sorted(facts.strides)[:1] in ([], [1]) and np.prod(facts.shape) == 1 + sum(
        stride * (extent - 1) for stride, extent in zip(facts.strides, facts.shape, strict=True)
    )
    return (
        (consumer == "`jnp.from_dlpack`" and jax.__version_info__ >= (0, 12) and not is_dense)
        or (consumer.startswith(("`torch.", "`tvm_ffi.")) and is_float8 and torch.__version__ < "2.9")
        or (consumer in ("`to_jax()`", "`jnp.from_dlpack`") and is_float8 and jax.__version_info__ < (0, 10))
        or (consumer == "`pa.Array.from_dlpack`" and not hasattr(pa.Array, "from_dlpack"))
    )


def would_abort(consumer, facts):
    """Older versions of torch end the process on a negative stride, whoever produced it."""
    return (
        consumer.startswith(("`torch.", "`tvm_ffi."))
        and min(facts.strides, default=0) < 0
        and torch.__version__ < "2.16"
    )


def source_address(source):
    if isinstance(source, pa.Array):
        return arrow_facts(source)[0]
    if isinstance(source, (np.ndarray, memoryview)):
        return np.asarray(source).ctypes.data
    return source.data_ptr() if hasattr(source, "data_ptr") else source.unsafe_buffer_pointer()


def test_every_producer_reaches_every_consumer():
    outcomes = collections.defaultdict(set)
    for (producer, make), dtype, (layout, lay_out) in itertools.product(PRODUCERS.items(), DTYPES, LAYOUTS.items()):
        expected = lay_out(aligned(dtype))
        if (source := make(expected)) is None:
            continue
        if dtype.name.startswith("float8") and not producer.startswith("NumPy") and torch.__version__ < "2.9":
            continue  # Frameworks of that age export no 8-bit floats.
        tensor = probe.identity(source)
        facts = probe.facts(tensor)
        assert (tensor.dtype, tensor.shape) == (dtype.name, expected.shape)
        assert expected.size == 0 or facts.address == source_address(source), "an import must never copy"
        for consumer, consume in CONSUMERS.items():
            case = f"{producer} {dtype} {layout} {consumer}"
            if would_abort(consumer, facts):
                continue
            try:
                address, values = consume(tensor)
            except Exception:
                assert may_refuse(consumer, dtype, facts) or may_refuse_in_this_version(consumer, dtype, facts), case
                outcome = "error"
            else:
                assert (values.dtype, values.shape, values.tobytes()) == (dtype, expected.shape, expected.tobytes()), (
                    case
                )
                outcome = "shares" if address == facts.address else "copies"
            if producer == "NumPy" and own(dtype) and dtype.kind in "iuf":
                outcomes[consumer, layout].add(outcome)
            elif producer == "NumPy, read-only" and dtype == "f4" and layout == "1-d":
                outcomes[consumer, "read-only"].add(outcome)
            elif producer == "NumPy" and dtype == ml_dtypes.bfloat16 and layout == "1-d":
                outcomes[consumer, "bfloat16"].add(outcome)

    if os.environ.get("OTHER_VERSIONS"):  # The manual's table is for the versions in tests/requirements.txt.
        return
    columns = ["1-d", "transposed", "stepped", "reversed", "broadcast", "read-only", "bfloat16"]
    rows = [["Consumer", *columns], ["---"] * (len(columns) + 1)]
    rows += [
        [consumer, *("/".join(sorted(outcomes[consumer, column])) for column in columns)] for consumer in CONSUMERS
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page = pathlib.Path(__file__).parents[2] / "docs/python.md"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(re.sub(r"\| Consumer \|.*\n(\|.*\n)*", table, page.read_text()))
    assert table in page.read_text(), "run with UPDATE_DOCS=1 to rewrite the table"


def test_no_consumer_misreads_a_result_when_asked_for_another_dtype():
    consumers = [(np, "asarray"), (np, "array"), (jnp, "asarray"), (jnp, "array")]
    consumers += [(torch, "asarray"), (torch, "as_tensor"), (torch, "tensor")]
    for (module, name), dtype, layout in itertools.product(consumers, ["i4", "u1", "f8", ml_dtypes.bfloat16], LAYOUTS):
        source = LAYOUTS[layout](aligned(np.dtype(dtype)))
        if module is not torch or layout != "reversed":
            result = getattr(module, name)(probe.identity(source), dtype=module.float32)
            assert (result.dtype, tuple(result.shape)) == (module.float32, source.shape)
            assert result.tolist() == source.astype("f4").tolist(), (module, name, dtype, layout)
