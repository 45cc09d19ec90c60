"""torch: what it may export, autograd, and data loaders."""

import io
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import probe
import pytest
import torch
from torch.autograd import forward_ad


class Plain(torch.Tensor):
    pass


class CallsSuper(torch.Tensor):
    def __dlpack__(self, **arguments):
        return super().__dlpack__(**arguments)


# These go through the exchange table, and through `__dlpack__`.
each_way_in = pytest.mark.parametrize("kind", [torch.Tensor, Plain, CallsSuper])


@each_way_in
def test_torch_values_that_are_not_in_memory_are_refused(kind):
    complex_ = torch.tensor([1 + 1j]).as_subclass(kind)
    with pytest.raises(BufferError, match=r"resolve_neg\(\)"):
        probe.view(complex_.conj().imag)
    assert probe.view(complex_.conj().imag.resolve_neg()) == [-1]
    with pytest.raises(BufferError, match="conjugate"):
        probe.facts(complex_.conj())
    with pytest.raises(BufferError, match=r"detach\(\)"):
        probe.view(torch.ones(1, requires_grad=True).as_subclass(kind))


def test_other_kinds_of_torch_tensor_are_buffer_errors():
    ones = torch.ones(2, 2)
    for tensor in torch.nn.Parameter(ones), ones.to_sparse(), ones.to("meta"), torch._efficientzerotensor(4)[1:]:
        with pytest.raises(BufferError):
            probe.view(tensor)
    with pytest.raises(BufferError):
        torch.vmap(probe.view)(ones)
    assert probe.view(torch.nn.Parameter(ones, requires_grad=False)) == [1] * 4
    with torch.inference_mode():
        assert probe.view(ones * 2) == [2] * 4


def test_a_torch_subclass_decides_what_it_exports():
    class Doubles(torch.Tensor):
        def __dlpack__(self, **arguments):
            return (self.detach().as_subclass(torch.Tensor) * 2).__dlpack__(**arguments)

    assert probe.view(torch.ones(2, requires_grad=True).as_subclass(Doubles)) == [2, 2]


def test_to_torch_copies_only_what_torch_would_misuse():
    odd = np.frombuffer(bytearray(9), "f4", offset=1)
    for tensor in probe.arange(4, False), probe.identity(np.arange(4, dtype="f4")[::-1]), probe.identity(odd):
        before = probe.values(tensor)
        assert tensor.to_torch().add_(1).sub(1).tolist() == before == probe.values(tensor)
        with pytest.raises(BufferError, match="copy=False"):
            tensor.to_torch(copy=False)
    tensor = probe.arange(4)
    assert (
        tensor.to_torch(copy=False).data_ptr() == probe.facts(tensor).address != tensor.to_torch(copy=True).data_ptr()
    )


def test_a_dtype_that_torch_refuses_does_not_leak():
    array = np.zeros(2, ml_dtypes.float8_e3m4)
    references = sys.getrefcount(array)
    with pytest.raises(TypeError, match="torch has no float8_e3m4"):
        probe.identity(array).to_torch()
    assert sys.getrefcount(array) == references


def test_a_state_dict_is_lent_in_one_call():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    lent = probe.lend_all(model.state_dict())
    assert {name: probe.facts(x).address for name, x in lent.items()} == {
        name: x.data_ptr() for name, x in model.state_dict().items()
    }
    with pytest.raises(BufferError, match="`mask`: Candle has no bool"):
        probe.lend_all(model.state_dict() | {"mask": torch.ones(2, dtype=torch.bool)})
    with pytest.raises(TypeError, match="(?s)`note`: expected a tensor.*`0.weight`: the tensor requires grad"):
        probe.lend_all({"note": "text"} | dict(model.named_parameters()))


def test_a_forked_data_loader_worker_copies_and_releases(isolated):
    isolated("""
        import numpy as np, torch

        class Transposes(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                source = np.arange(1500 * 1500, dtype="f4").reshape(1500, 1500) + index
                probe.drop_on_thread(source)
                return probe.through_candle(source.T).to_torch()[1, :2].clone()

        Transposes()[0]
        loader = torch.utils.data.DataLoader(Transposes(), num_workers=2, multiprocessing_context="fork", timeout=120)
        assert [batch[0].tolist() for batch in loader] == [[1 + i, 1501 + i] for i in range(4)]
    """)


@each_way_in
@pytest.mark.parametrize("write", [probe.number, probe.ops.zero_detached, lambda x: probe.ops.negative(x, out=x)])
def test_a_write_tells_autograd(kind, write):
    w, x = torch.ones(3, requires_grad=True), torch.ones(3).as_subclass(kind)
    y = (w * x).sum()
    probe.view(x)
    y.backward(retain_graph=True)
    write(x[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@each_way_in
def test_a_tensor_that_requires_grad_is_accepted_whenever_grad_mode_is_off(kind):
    class Negative(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: probe.ops.negative(x))

    weight = torch.nn.Parameter(torch.ones(2))
    Negative.apply(weight.as_subclass(kind)).sum().backward()
    assert weight.grad.tolist() == [-1, -1]
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            probe.ops.bump(weight if kind is torch.Tensor else weight.as_subclass(kind))
            probe.number(torch.ones(1))
    assert weight.tolist() == [3, 3]
    with pytest.raises(BufferError, match=r"torch\.no_grad\(\).*torch\.autograd\.Function"):
        probe.view(weight.as_subclass(kind))


@each_way_in
def test_a_forward_mode_tangent_is_not_dropped(kind):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1)).as_subclass(kind)
        with pytest.raises(BufferError, match="tangent"):
            probe.view(dual)
        assert probe.view(dual.detach()) == probe.view(torch.ones(1)) == [1]
    with pytest.raises(BufferError):
        torch.func.jvp(probe.ops.negative, (torch.ones(1),), (torch.ones(1),))


def test_the_private_and_the_public_way_in_give_one_answer(isolated):
    code = """
        import torch
        from torch.autograd import forward_ad
        {}
        def facts(x):
            try:
                facts = probe.facts(x)
            except BufferError as error:
                return str(error).partition(":")[0]
            offset = x.numel() and facts.address - x.untyped_storage().data_ptr()
            return offset, facts.shape, facts.strides, facts.dtype, facts.device, facts.writable

        dtypes = sorted({{dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}}, key=str)
        tensors = [torch.zeros(2, 3, 16, dtype=torch.uint8).view(dtype) for dtype in dtypes]
        x, z = torch.ones(2, 3, 4), torch.ones(2, dtype=torch.complex64)
        tensors += [x[1], x[1, 2, 3], x[:, :0], x[:, 1:2, ::2], x.permute(2, 0, 1), x[0, 0].expand(5, 4)]
        tensors += [x.to_sparse(), x.to("meta"), x.to_mkldnn(), torch.nested.nested_tensor([x, x[:1]])]
        tensors += [z.conj(), z.conj().imag, z.imag, torch._neg_view(x), torch._efficientzerotensor(4)]
        tensors += [x.clone().share_memory_(), torch.from_numpy(x.clone().numpy()), torch.ones([1] * 40)]
        tensors += [torch.nn.Parameter(x), torch.nn.Parameter(x)[0], torch.nn.Parameter(x, requires_grad=False)]
        with forward_ad.dual_level():
            written = torch.zeros(2, 3, 4)
            earlier_view = written[0]
            tensors += [written.copy_(forward_ad.make_dual(x, x)), earlier_view]
            # A dtype or an allocator that is new to us comes by the public way first.
            for tensor in tensors * 2:
                print(facts(tensor))
    """
    private = isolated(code.format("")).stdout
    assert private == isolated(code.format("torch.Tensor._cdata = torch.UntypedStorage._cdata = None")).stdout
    assert private.count("tangent") == 4 and private.count("requires grad") == 4 and private.count("True") > 40


def test_a_wrapper_cannot_hide_a_lazy_negation():
    wrap = getattr(torch.utils.dlpack, "ReadOnlyTensorWrapper", lambda x: x)
    with pytest.raises(BufferError, match="negated"):
        probe.view(wrap(torch.tensor([1j]).conj().imag))
    assert probe.view(wrap(torch.ones(1))) == [1]


def test_every_writable_layout_is_shared_both_ways():
    source = np.zeros(6, "f4")
    shared = probe.identity(source[::2]).to_torch(copy=False)
    probe.number(shared)
    assert source.tolist() == [0, 0, 1, 0, 2, 0]
    tensor = probe.arange(4)
    assert probe.ops.with_shape(tensor, [2, 2]).to_torch().data_ptr() == probe.facts(tensor).address


def test_an_argument_keeps_the_gil(lets_go_of_the_gil):
    for x in torch.ones(4), torch.nn.Parameter(torch.ones(4)), torch.ones(4).as_subclass(Plain):
        with torch.no_grad():
            assert not lets_go_of_the_gil(lambda x=x: (probe.view(x), probe.number(x)))


def test_an_argument_keeps_the_gil_on_a_worker_too(lets_go_of_the_gil):
    source = itertools.cycle([torch.ones(4) for _ in range(200_000)])
    with ThreadPoolExecutor(1) as worker:
        assert not worker.submit(lets_go_of_the_gil, lambda: probe.view(next(source))).result()


def test_a_result_passes_through_torch_save():
    file = io.BytesIO()
    torch.save({"x": probe.copy(torch.ones(2, dtype=torch.bfloat16))}, file)
    with torch.serialization.safe_globals([probe.Tensor]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["x"].to_torch().tolist() == [1, 1]


class Results(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return probe.identity(np.float32([index, -index]))


@pytest.mark.parametrize(("context", "batch_size"), [("fork", None), ("fork", 2), ("spawn", 2), ("spawn", None)])
def test_a_data_loader_worker_returns_results(context, batch_size):
    loader = torch.utils.data.DataLoader(
        Results(), batch_size, num_workers=1, multiprocessing_context=context, timeout=120
    )
    assert [value for batch in loader for value in probe.view(batch)] == [0, 0, 1, -1, 2, -2, 3, -3]


def test_a_fork_while_another_thread_first_looks_at_torch(isolated):
    isolated("""
        import ctypes, os, signal, threading, torch
        x, inside, forked, load = torch.ones(2), threading.Event(), threading.Event(), ctypes.CDLL

        def wait_for_the_fork(path):
            ctypes.CDLL = load
            inside.set(), forked.wait()
            return load(path)

        ctypes.CDLL = wait_for_the_fork
        threading.Thread(target=probe.view, args=[x]).start()
        assert inside.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(probe.view(x) != [1, 1])
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """)
