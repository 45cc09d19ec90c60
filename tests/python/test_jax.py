"""JAX, whose arrays must never change."""

import gc
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
import probe
import pytest


def test_read_only_data_reaches_jax_as_a_copy():
    tensor = probe.arange(4, False)
    assert jnp.from_dlpack(tensor).tolist() == tensor.to_jax().tolist() == [0, 1, 2, 3]
    assert tensor.to_jax().unsafe_buffer_pointer() != probe.facts(tensor).address
    with pytest.raises(BufferError, match="read-only"):
        tensor.to_jax(copy=False)
    aligned = probe.copy(tensor)
    assert aligned.to_jax(copy=False).unsafe_buffer_pointer() == probe.facts(aligned).address


def test_jax_gives_memory_back(eventually):
    room = np.ones(40, "f4")
    array = room[-room.ctypes.data % 64 // 4 :][:4]
    references = sys.getrefcount(array)
    for take in jnp.from_dlpack, lambda tensor: tensor.to_jax(copy=False):
        shared = take(probe.identity(array))
        assert sys.getrefcount(array) > references
        del shared
        assert eventually(lambda: sys.getrefcount(array) == references)


def test_jax_does_not_narrow_silently(isolated):
    isolated(
        """
        import numpy as np, pytest
        with pytest.raises(TypeError, match="jax_enable_x64"):
            probe.identity(np.array([2**40])).to_jax()
        assert probe.identity(np.complex64([1j])).to_jax().tolist() == [1j]
        """,
        JAX_ENABLE_X64="0",
    )


def test_jax_memory_outlives_deletion_and_donation(isolated):
    isolated("""
        import jax, jax.numpy as jnp, pytest
        for change in lambda x: x.delete(), jax.jit(lambda x: x + 1, donate_argnums=0):
            x = jnp.full(200_000, 7, "f4") * 1
            held, result = probe.Held(x), change(x)
            litter = jax.block_until_ready([result] + [jnp.zeros(200_000, "f4") + 1 for _ in range(4)])
            assert held.read()[1] == [7] * 200_000
        x = jnp.ones(3)
        x.delete()
        with pytest.raises(BufferError, match="deleted"):
            probe.view(x)
    """)


def test_jax_releases_imports_from_its_own_threads(isolated):
    isolated("""
        import jax, numpy as np
        for _ in range(200):
            jax.numpy.sin(probe.identity(probe.copy(np.ones(50_000, "f4")).to_numpy()).to_jax(copy=False))
    """)


def test_an_array_never_changes_under_jax(eventually):
    def aligned():
        return probe.copy(np.ones(4, "f4"))

    for reach in probe.Tensor.to_numpy, np.asarray, probe.identity:
        tensor = aligned()
        alias = reach(tensor)
        arrays = [tensor.to_jax(), probe.identity(alias).to_jax(), probe.to_framework(alias, "jax")]
        probe.number(alias)
        assert [array.tolist() for array in arrays] == [[1] * 4] * 3

    tensor = aligned()
    array = tensor.to_jax()
    assert array.unsafe_buffer_pointer() == probe.facts(tensor).address and not tensor.to_numpy().flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        probe.number(tensor)
    del array
    assert eventually(lambda: probe.facts(tensor).writable)


def test_copies_for_jax_do_not_outlive_their_arrays(eventually):
    def resident():
        gc.collect()
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * resource.getpagesize()

    tensor = probe.identity(np.ones(20_000_000, "f4")[::2])
    tensor.to_jax()
    before = resident()
    # Later versions take no legacy capsule, and refuse strides with gaps.
    from_dlpack = jnp.from_dlpack if jax.__version_info__ < (0, 12) else probe.Tensor.to_jax
    arrays = [take(tensor) for take in [from_dlpack, probe.Tensor.to_jax] * 5]
    assert resident() > before + 300e6
    del arrays
    assert eventually(lambda: resident() < before + 100e6)


def test_bfloat16_on_a_second_cpu_device_is_shared_and_copied(isolated):
    isolated(
        """
        import jax, jax.numpy as jnp, raw
        second = jax.devices()[1]
        tensor = probe.identity(jax.device_put(jnp.ones(2, jnp.bfloat16), second))
        assert tensor.to_jax(copy=True).tolist() == jnp.from_dlpack(tensor, copy=True).tolist() == [1, 1]
        with raw.Consumer(tensor.__dlpack__(copy=True, max_version=(1, 0))) as consumer:
            assert tuple(consumer.tensor.device) == tensor.__dlpack_device__()
        for dtype in jnp.bfloat16, jnp.float32:
            x = jax.device_put(jnp.ones(2, dtype), second)
            assert (probe.ops.like(x, probe.copy(x)) + x).tolist() == [2, 2]
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
    )


def test_a_traced_value_names_the_way_out():
    with pytest.raises(TypeError, match="pure_callback"):
        jax.jit(probe.ops.negative)(jnp.ones(2, "f4"))


def test_a_result_is_the_array_that_jaxs_own_import_gives():
    for dtype in "f4", "i1", "?", "c8", jnp.bfloat16:
        for shape in (), (0, 3), (2, 3), (40, 1000):
            x = jnp.from_dlpack(probe.copy(jnp.ones(shape, dtype)))
            y = probe.ops.like(x, probe.copy(x))
            assert (y.aval, y.sharding, y.committed, type(y)) == (x.aval, x.sharding, x.committed, type(x))
            assert jax.jit(lambda a, b: (a == b).all())(x, y)


def test_result_of_uncommitted_argument_is_uncommitted(isolated):
    isolated(
        """
        import jax, jax.numpy as jnp
        x = jnp.ones(2, "f4")
        assert (probe.ops.negative(x) + jax.device_put(x, jax.devices()[1])).tolist() == [0, 0]
        assert probe.ops.negative(jax.device_put(x, jax.devices()[0])).committed
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
    )


def test_index_result_is_narrowed_if_it_fits(isolated):
    isolated(
        """
        import jax.numpy as jnp, numpy as np, pytest
        indices = probe.ops.like(jnp.ones(2), np.int64([1, -2]))
        assert (indices.dtype, indices.tolist()) == (jnp.int32, [1, -2])
        with pytest.raises(OverflowError):
            probe.ops.like(jnp.ones(2), np.int64([2**40]))
        """,
        JAX_ENABLE_X64="0",
    )


def test_aligned_transposed_result_is_accepted():
    x = np.arange(6, dtype="f4").reshape(2, 3)
    transposed = probe.ops.transposed(probe.copy(x))
    assert transposed.to_jax().tolist() == x.T.tolist()
