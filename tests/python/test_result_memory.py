"""Results that view an argument: autograd, lifetimes, and loops that pass each result back in."""

import gc
import io
import pickle
import weakref

import numpy as np
import probe
import pytest
import torch
from probe import ops

VIEWS = {
    "same": ops.same,
    "transposed": ops.transposed,
    "sliced": lambda x: ops.sliced(x, 1, 2, "float32"),
    "reinterpreted": lambda x: ops.sliced(ops.sliced(x, 1, 1, "int32"), 0, 1, "float32"),
    "object": lambda x: ops.first_row(x, 2).to_torch(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_write_to_argument_invalidates_saved_view(view):
    x, weight = torch.ones(4, 2), torch.ones((), requires_grad=True)
    loss = (VIEWS[view](x) * weight).sum()
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_view_has_expected_elements():
    x = torch.arange(24.0).reshape(4, 6)[:, 1::2]
    assert torch.equal(ops.transposed(x), x.T) and ops.transposed(x).data_ptr() == x.data_ptr()
    assert torch.equal(ops.sliced(x, 1, 2, "int32"), x[1::2].view(torch.int32))
    assert torch.equal(ops.sliced(x, 0, -1, "float32"), x.flip(0))
    assert ops.sliced(x, 4, 1, "int32").shape == (0, 3) and ops.sliced(x, 4, 1, "int32").dtype == torch.int32


def test_export_at_reused_address_keeps_its_own_memory(isolated):
    isolated("""
        import numpy as np, torch
        N = 10_000_000
        for create in torch.ones, lambda n: torch.from_numpy(np.ones(n, "f4")):
            for export in probe.Tensor.to_numpy, torch.from_dlpack:
                source = torch.zeros(N)
                stale = export(probe.identity(torch.from_dlpack(source)))
                source.untyped_storage().resize_(0)
                assert export(probe.identity(create(N))).sum() == N
    """)


def test_result_does_not_keep_autograd_graph():
    activation = torch.ones(4)
    alive, loss = weakref.ref(activation.untyped_storage()), (activation * torch.ones(4, requires_grad=True)).sum()
    with torch.no_grad():
        results = [probe.identity(loss), probe.to_framework(loss, "numpy"), ops.same(loss)]
    del activation, loss
    assert alive() is None and list(map(float, results)) == [4] * 3


def test_argument_that_stores_its_result_is_collected():
    x = torch.ones(4)
    x.cached, alive = probe.identity(x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_class_refills_buffer_that_torch_has():
    image = ops.Image(probe.arange(4))
    first, second = image.buffer().to_torch(), image.fill(1).to_torch()
    image.fill(2)
    assert first.tolist() == probe.view(second) == [2] * 4


def test_random_chains_keep_values_and_memory_flat(isolated, tmp_path):
    isolated(f"""
        import random, sys, numpy as np, torch, jax.numpy as jnp
        from conftest import get_resident_bytes, load_second_extension
        extensions = [probe, load_second_extension({str(tmp_path)!r})]
        consumers = [
            lambda r: r, lambda r: r.to_numpy(), lambda r: r.to_torch(), np.asarray, torch.from_dlpack,
            lambda r: memoryview(r.to_numpy()), lambda r: torch.from_numpy(r.to_numpy()),
            lambda r: r.__dlpack__(max_version=(1, 0)), lambda r: np.asarray(r)[:],
            lambda r: r.to_torch().numpy(),
        ] + [np.from_dlpack] * (np.lib.NumpyVersion(np.__version__) >= "2.2.5")
        rng = random.Random(0)
        for x in np.zeros((2, 2), "f4"), torch.zeros(2, 2), probe.copy(jnp.zeros((2, 2), "f4")), torch.zeros(0, 2):
            expected = np.array(x)
            for step in range(12_000):
                extension, choice = rng.choice(extensions), rng.randrange(3)
                if choice == 0:
                    x, expected = rng.choice(consumers)(extension.ops.bump(x)), expected + 1
                elif choice == 1:
                    x, expected = extension.ops.transposed(x), expected.T
                else:
                    x = rng.choice(consumers)(extension.identity(x))
                if step == 2000:
                    memory, blocks = get_resident_bytes(), sys.getallocatedblocks()
            assert get_resident_bytes() < memory + 1e6 and sys.getallocatedblocks() < blocks + 500
            assert probe.view(x) == expected.flatten().tolist() and len(sys._dlbridge_keepers_v1) < 5
    """)


def test_long_chain_is_released_without_recursion(isolated):
    isolated("""
        import numpy as np

        class Opaque:
            def __init__(self, tensor):
                self.tensor, self.__array_interface__ = tensor, tensor.__array_interface__

        x = probe.arange(4)
        for _ in range(100_000):
            x = probe.identity(np.asarray(Opaque(x)))
        del x
        assert probe.live() == 0
    """)


FIRST_CALLS = {
    "make_fx": "assert make_fx(call)(x).code == make_fx(torch.sin)(x).code",
    "vmap": "torch.vmap(call)(x)",
    "grad": "torch.func.grad(lambda y: call(y).sum())(x)",
    "fake": "with FakeTensorMode(): call(torch.ones(2))",
    "checkpoint": "checkpoint(call, x.requires_grad_(), use_reentrant=False, context_fn=save_all).sum().backward()",
}


def test_first_call_under_mode_has_no_effect(isolated):
    isolated(f"""
        import os, torch
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
        torch.set_num_threads(1)
        x, plain, shared = torch.ones(2), torch.ones(2), torch.ones(2).share_memory_()
        save_all = lambda: create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        make_fx(torch.sin)(x)

        def call(y):
            assert probe.view(plain) == probe.view(shared) == [1, 1]
            return torch.sin(y)

        for name, code in {FIRST_CALLS!r}.items():
            if (child := os.fork()) == 0:
                exec(code.replace("make_fx(torch.sin)", "make_fx(lambda y: torch.sin(y))"))
                # A tensor stays resizable only if the probes of the private layout have passed.
                os._exit(not plain.untyped_storage().resizable())
            assert os.waitpid(child, 0)[1] == 0, name
    """)


def test_shared_memory_tensor_needs_no_numpy(isolated):
    isolated("""
        import sys
        sys.modules["numpy"] = None
        import torch
        assert probe.view(torch.ones(2).share_memory_()) == [1, 1]
    """)


def test_packed_weights_stay_usable(isolated):
    isolated("""
        import torch
        packed = torch.fbgemm_pack_gemm_matrix_fp16(torch.ones(2, 2))
        probe.identity(packed)
        assert torch.fbgemm_linear_fp16_weight(torch.ones(1, 2), packed, torch.zeros(2)).tolist() == [[2, 2]]
    """)


def test_kept_alias_survives_move_of_its_tensor(isolated):
    isolated("""
        import numpy as np, torch
        N = 10_000_000
        wrap = getattr(torch.utils.dlpack, "ReadOnlyTensorWrapper", lambda x: x)
        aliases = [torch.Tensor.numpy, lambda x: memoryview(x.numpy()[:]), lambda x: wrap(x._lazy_clone()[:])]
        aliases += [lambda x: probe.Tensor("float32", (N,), x.numpy())]
        if torch.__version__.startswith("2.16."):
            aliases += [torch.utils.dlpack.to_dlpack, lambda x: x.__dlpack__(max_version=(1, 0)), np.from_dlpack]
        for alias in aliases:
            for move in torch.Tensor.share_memory_, lambda x: setattr(x, "data", torch.zeros(1)):
                x = torch.ones(N)
                kept = probe.ops.Image(alias(x))
                move(x)
                del x
                assert kept.buffer().to_numpy().sum() == N
    """)


def test_write_after_torch_moves_memory_is_error():
    x = torch.zeros(4)
    kept = ops.Image(x)
    x.share_memory_()
    with pytest.raises(RuntimeError, match="moved or freed"):
        kept.fill(1)
    assert kept.values() == [0] * 4


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[1:]])
@pytest.mark.parametrize("keep", [probe.identity, ops.same, lambda x: probe.to_framework(x, "torch")])
def test_array_under_result_cannot_be_resized(keep, view):
    array = np.zeros(4, "f4")
    kept = keep(view(array))
    with pytest.raises(ValueError):
        array.resize(4000, refcheck=False)
    del kept
    probe.view(array)  # torch's deleter only queues the release.
    array.resize(4000, refcheck=False)


UNSHAREABLE = [
    (lambda: torch.ones(2, 2).to_sparse(), "x.to_dense()"),
    (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(2)]), "x.to_padded_tensor(0)"),
    (lambda: torch.nested.nested_tensor([torch.ones(2)] * 2, layout=torch.jagged), "x.to_padded_tensor(0)"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("create", "remedy"), UNSHAREABLE)
def test_unshareable_tensor_names_remedy(create, remedy):
    with pytest.raises(BufferError) as error:
        probe.view(create())
    assert f"`{remedy}`" in str(error.value) and probe.view(eval(remedy, {"x": create()})) == [1] * 4


def test_distributed_and_freed_tensors_name_their_kind(isolated):
    isolated("""
        import pytest, torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        x = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)))
        with pytest.raises(BufferError, match="DTensor.*to_local"):
            probe.view(x)
        assert probe.view(x.to_local()) == [1, 1]
        (x := torch.ones(2)).untyped_storage().resize_(0)
        with pytest.raises(BufferError, match="FSDP"):
            probe.view(x)
    """)


def test_protocol_5_sends_data_out_of_band():
    tensor, buffers = probe.arange(1000), []
    stream = pickle.dumps(tensor, 5, buffer_callback=buffers.append)
    assert (
        len(stream) < 200 and probe.facts(pickle.loads(stream, buffers=buffers)).address == probe.facts(tensor).address
    )
    for source in tensor, probe.arange(1000, False), probe.arange(0):
        restored = pickle.load(io.BytesIO(pickle.dumps(source, 5)))
        assert probe.view(restored) == probe.view(source) and probe.facts(restored).writable


def test_dtype_cache_checks_byte_order():
    array = pickle.loads(pickle.dumps(np.arange(2, dtype="f4")))
    assert probe.view(array) == probe.view(array) == [0, 1]
    with pytest.raises(BufferError, match="byte order"):
        probe.view(array.astype(">f4"))


def test_tobytes_without_memory_raises(isolated):
    isolated("""
        import resource, numpy as np, pytest
        tensor = probe.identity(np.zeros(1 << 30, "u1"))
        with open("/proc/self/statm") as statm:
            limit = int(statm.read().split()[0]) * resource.getpagesize() + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(MemoryError):
            tensor.tobytes()
    """)


def test_class_without_mro_is_imported(isolated):
    isolated("""
        import _testbuffer
        assert probe.view(_testbuffer.ndarray([1.0, 2.0], shape=[2], format="f")) == [1, 2]
    """)
