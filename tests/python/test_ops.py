"""What an op is built from: results of the caller's kind, `out`, converting arguments, and errors."""

import array
import re

import array_api_strict
import jax.numpy as jnp
import numpy as np
import pandas as pd
import probe
import pytest
import raw
import torch
from probe import ops


@pytest.mark.parametrize("make", [np.asarray, torch.asarray, jnp.asarray, array_api_strict.asarray, probe.identity])
def test_a_result_is_the_callers_own_kind_of_array(make):
    x = make(np.float32([1, 2]))
    assert (
        type(ops.negative(x)) is type(x)
        and list(map(bool, (ops.negative(x) == make(np.float32([-1, -2]))))) == [True] * 2
    )
    single, listed, named = ops.nested(x)
    assert {type(single), type(listed[0]), type(named["one"])} == {type(x)}


def test_what_has_no_framework_gets_our_object():
    for x in array.array("f", [1]), raw.Producer([1]), raw.Producer([1]).capsule(raw.Versioned):
        assert type(ops.negative(x)) is probe.Tensor
    assert type(ops.negative(np.float32(1))) is np.ndarray


@pytest.mark.parametrize("make", [np.asarray, torch.asarray, probe.identity])
def test_out_is_the_callers_very_object_and_may_be_an_input(make):
    x, out = make(np.float32([1, 2])), make(np.zeros(4, "f4")[::2])
    assert ops.negative(x, out=out) is out and ops.negative(x, out=x) is x
    assert probe.view(out) == probe.view(x) == [-1, -2]
    assert ops.fill(out, 7) is out and probe.view(out) == [7, 7]


def test_out_may_overlap_the_result_and_must_match_it():
    x = np.arange(4, dtype="f4")
    assert ops.like(x, x[::-1], out=x).tolist() == [3, 2, 1, 0]
    with pytest.raises(ValueError, match=re.escape("`out` to have shape [4], found [2]")):
        ops.negative(x, out=np.zeros(2, "f4"))
    with pytest.raises(TypeError, match="float32, found float64"):
        ops.negative(x, out=np.zeros(4))
    with pytest.raises(BufferError, match="read-only"):
        ops.negative(x, out=jnp.zeros(4, "f4"))


def test_a_shape_error_names_the_argument_and_both_shapes():
    with pytest.raises(ValueError, match=re.escape("expected `x` to have shape [_, 4], found [2, 3]")):
        ops.first_row(np.zeros((2, 3)), 4)


# A call, an argument that it refuses, and the cure that its message must name.
CURES = [
    (probe.view, [np.float32(1)], "np.asarray(x)"),
    (probe.view, pd.Series([1], dtype="f4"), "np.asarray(x)"),
    (probe.view, np.zeros(2), "x.astype(dtype)"),
    (probe.view, torch.zeros(2).half(), "x.to(dtype)"),
    (probe.view, np.zeros(2, ">f4"), 'x.astype(x.dtype.newbyteorder("="))'),
    (probe.view, np.frombuffer(bytes(9), "f4", offset=1), "np.array(x)"),
    (probe.view_bool, np.uint8([2]).view(bool), "x.view(uint8) != 0"),
    (probe.number, jnp.zeros(2, "f4"), "np.array(x)"),
    (probe.number, raw.OldProducer(), "np.array(x)"),
    (probe.number, torch.zeros(1).expand(2), "x.clone()"),
    (lambda x: ops.with_shape(x, [4]), np.zeros((2, 2)).T, "np.ascontiguousarray(x)"),
    (lambda x: ops.with_shape(x, [4]), torch.zeros(2, 2).T, "x.contiguous()"),
    (lambda x: ops.reinterpret(x, "int32"), np.zeros(2), "x.view(dtype)"),
]


@pytest.mark.parametrize(("call", "x", "cure"), CURES, ids=[cure for *_, cure in CURES])
def test_errors_name_a_cure_that_works_in_python(call, x, cure):
    with pytest.raises((TypeError, BufferError), match=re.escape(f"`{cure}`")) as refusal:
        call(x)
    assert not re.search("handle|assume_writable|to_host|`copy`|`cast`", str(refusal.value))
    x = probe.identity(x) if isinstance(x, raw.Producer) else x
    call(eval(cure, {"np": np, "x": x, "uint8": np.uint8, "dtype": torch.float32 if torch.is_tensor(x) else "f4"}))
