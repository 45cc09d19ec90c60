"""torch: storages that are moved, shared or freed under Rust's handles."""

import functools
import importlib.util
import itertools
import shutil

import numpy as np
import probe
import pytest
import torch


def test_torch_tensors_without_memory_are_errors(isolated):
    isolated("""
        import pytest, torch

        class Wrapper(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
                raise NotImplementedError

        wrap = torch.Tensor._make_wrapper_subclass
        tensors = [wrap(Wrapper, (4,), strides=(1,), storage_offset=at) for at in (0, 9000)]
        for size in 0, 8:
            whole = torch.ones(100_000)
            tensors += [whole[90_000:], whole]
            whole.untyped_storage().resize_(size)
        for tensor in tensors:
            with pytest.raises(BufferError):
                probe.view(tensor)
    """)


def test_rust_keeps_the_old_shape_and_values_of_a_torch_tensor(isolated):
    isolated("""
        import torch

        class Subclass(torch.Tensor):
            pass

        for kind in torch.Tensor, Subclass:
            for change in torch.Tensor.t_, lambda x: setattr(x, "data", torch.zeros(1)), torch.Tensor.set_:
                x = torch.full((500, 300), 7.0).as_subclass(kind)
                held = probe.Held(x)
                change(x)
                litter = [torch.zeros(500, 300) for _ in range(4)]
                assert held.read() == ([500, 300], [7.0] * 150_000)

        module = torch.nn.Linear(500, 300).requires_grad_(False)
        held, before = probe.Held(module.weight), module.weight.flatten().tolist()
        module.half()
        litter = [torch.zeros(500, 300) for _ in range(4)]
        assert held.read()[1] == before
    """)


def test_memory_that_torch_moves_is_still_there_for_rust(isolated):
    isolated("""
        import concurrent.futures, torch
        N = 300_000

        # Each keeps `x`, and gives a function that sums what it kept.
        keepers = [
            lambda x: (lambda held: lambda: sum(held.read()[1]))(probe.Held(x)),
            lambda x: (lambda kept: lambda: sum(kept.values()))(probe.ops.Image(x)),
            lambda x: probe.identity(x).to_numpy().sum,
            lambda x: (lambda model: lambda: model.sum("x"))(probe.programs.Model({"x": x})),
        ]
        moves = [
            lambda x: x.resize_(10 * N),
            lambda x: x.untyped_storage().resize_(0),
            lambda x: torch.cat([torch.ones(N)] * 3, out=x),
            torch.Tensor.share_memory_,
        ]

        def check(keep, move):
            x = torch.full((N,), 2.0)
            total = keep(x)
            move(x)
            del x
            litter = [torch.zeros(N) for _ in range(4)]
            assert total() == 2 * N

        with concurrent.futures.ThreadPoolExecutor(1) as worker:
            for keep in keepers:
                for move in moves:
                    check(keep, move)
                    worker.submit(check, keep, move).result()
    """)


def test_memory_that_torch_moves_during_the_call_is_still_there(isolated):
    isolated("""
        import torch
        for move in torch.Tensor.share_memory_, lambda x: x.untyped_storage().resize_(0), torch.Tensor.set_:
            x = torch.full((300_000,), 2.0)
            assert probe.ops.sum_after(x, lambda: (move(x), [torch.zeros(300_000) for _ in range(4)])) == 600_000
    """)


def test_memory_is_freed_once_by_whichever_side_lets_go_last(tmp_path, live):
    spec = importlib.util.spec_from_file_location("second.probe", shutil.copy(probe.__file__, tmp_path))
    second = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(second)
    for order in itertools.permutations(range(3)):
        x = probe.arange(4).to_torch()
        held = [extension.Held(x) for extension in (probe, second, probe, second)][2:]
        steps = [x.share_memory_, functools.partial(held.__setitem__, 0, None), held.pop]
        for step in order:
            assert live() == 1 and all(kept.read()[1] == [0, 1, 2, 3] for kept in held if kept)
            steps[step]()
        assert live() == 0


def test_an_import_leaves_the_tensor_as_it_was():
    x = torch.ones(4)
    held = probe.Held(x)
    assert x.untyped_storage().resizable() and not x.is_shared()
    assert x._lazy_clone().add_(1).tolist() == [2] * 4
    assert x.resize_(4000).fill_(3).sum() == 12_000 and held.read() == ([4], [1] * 4)


@pytest.mark.parametrize("was_imported", [False, True])
def test_a_write_does_not_reach_a_lazy_clone(was_imported):
    x = torch.ones(4)
    probe.view(x if was_imported else torch.ones(4))
    first, second = x._lazy_clone(), x._lazy_clone()
    probe.number(x), probe.ops.bump(first)
    assert (x.tolist(), first.tolist(), second.tolist()) == ([0, 1, 2, 3], [2] * 4, [1] * 4)


def test_shared_and_mapped_memory_stays_so_under_a_kept_handle(tmp_path):
    (file := tmp_path / "values").write_bytes(np.ones(4, "f4").tobytes())
    for x in torch.ones(4).share_memory_(), torch.from_file(str(file), shared=True, size=4):
        held, _ = probe.Held(x), probe.Held(x)
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(4000)
        assert x.is_shared() and x.add_(1).sum() == sum(held.read()[1]) == 8


def test_without_torchs_private_layout_a_tensor_is_kept_from_resizing(isolated):
    isolated("""
        import pytest, torch
        torch.UntypedStorage._cdata = None
        x = torch.ones(300_000)
        kept = probe.ops.Image(x)
        with pytest.raises(RuntimeError, match="not resizable"):
            x.resize_(3_000_000)
        assert sum(kept.values()) == 300_000
        del torch.UntypedStorage._cdata
        x.untyped_storage().share_memory_()
        with pytest.raises(RuntimeError, match="moved or freed"):
            kept.values()
    """)


def test_threads_import_move_and_free_while_the_process_forks(isolated):
    isolated("""
        import os, threading, torch
        stop = threading.Event()
        probe.Held(torch.ones(8).resize_(800)).read()  # torch does not survive a fork during its own first use.

        def churn():
            while not stop.is_set():
                tensors = [torch.ones(8) for _ in range(50)]
                held = [probe.Held(x) for x in tensors][::2]
                for x in tensors:
                    x.resize_(800)
                assert all(kept.read()[1] == [1] * 8 for kept in held)

        threading.excepthook = lambda _: os._exit(1)
        threads = [threading.Thread(target=churn) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(20):
            child = os.fork()
            if child == 0:
                os._exit(probe.view(torch.ones(2)) != [1, 1])
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
    """)


@pytest.mark.parametrize("convert", ["probe.Tensor.to_torch", "torch.from_dlpack"])
def test_passing_each_result_back_in_keeps_no_chain(isolated, convert):
    isolated(f"""
        import sys, torch
        for x in torch.zeros(4), probe.arange(4).to_torch():
            for step in range(30_000):
                x = {convert}(probe.ops.bump(x))
                if step == 1000:
                    blocks = sys.getallocatedblocks()
            assert x[0] == 30_000 and sys.getallocatedblocks() < blocks + 1000
    """)
