"""petsc4py, which has an old `__dlpack__` and keeps using memory after calling its deleter."""

import gc

import numpy as np
import probe
from petsc4py import PETSc


def test_a_vec_comes_in():
    vec = PETSc.Vec().createWithArray(np.arange(4.0))
    tensor = probe.identity(vec)
    assert probe.facts(tensor).address == vec.array.ctypes.data
    del vec
    gc.collect()
    assert probe.values(tensor) == [0, 1, 2, 3]


def test_a_vec_shares_our_memory():
    tensor = probe.copy(np.arange(4.0))
    PETSc.Vec().createWithDLPack(tensor).scale(2)
    assert probe.values(tensor) == [0, 2, 4, 6]


def test_a_vec_is_right_for_any_layout_while_our_object_lives():
    source = np.arange(300_000.0)
    for view in source, source[5:], source[::2], source[::-1], np.broadcast_to(source[7], 100_000):
        tensor = probe.identity(view)
        vecs = [PETSc.Vec().createWithDLPack(tensor) for _ in range(2)]
        litter = [np.zeros(300_000) for _ in range(4)]
        assert all((vec.array == view).all() for vec in vecs) and litter


def test_two_vecs_from_one_strided_result_are_independent():
    tensor = probe.identity(np.arange(8.0)[::2])
    first = PETSc.Vec().createWithDLPack(tensor)
    first.scale(2)
    second = PETSc.Vec().createWithDLPack(tensor)
    assert (first.array.tolist(), second.array.tolist()) == ([0, 4, 8, 12], [0, 2, 4, 6])
