"""Times each call from Python beside its peers. Prints one JSON record for each contest."""

import json
import pickle
import sys
import threading
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import contest
import jax.numpy as jnp
import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import nanobind_op
import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
import tvm_ffi
from huggingface_hub import hf_hub_download

# A table, a case, each contender's statement, and the names that the statements use.
Contest = tuple[str, str, dict[str, str], dict[str, Any]]


class Wrapper:
    """What dlpark's capsule needs before NumPy will take it."""

    __slots__ = ("capsule",)

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(
        self, stream: None = None, max_version: object = None, dl_device: None = None, copy: None = None
    ) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)


def ops() -> Iterator[Contest]:
    """y = -x, returned as the caller's kind of array."""
    tvm = tvm_ffi.load_module(str(Path(nanobind_op.__file__).with_name("tvm_op.so"))).negative
    names = vars(contest) | {"tvm": tvm, "nb_numpy": nanobind_op.numpy, "nb_torch": nanobind_op.torch}
    names |= {"nb_jax": nanobind_op.jax}
    for size, shape in ("13x7", (13, 7)), ("16 MB", (2003, 1999)):
        a = np.random.default_rng(0).random(shape, "f4")
        cases: list[tuple[str, Any, dict[str, str]]] = [
            ("NumPy", a, {"rust-numpy": "negative_rust_numpy(x)", "nanobind": "nb_numpy(x)"}),
            ("torch", torch.tensor(a), {"tvm-ffi": "tvm(x)", "nanobind": "nb_torch(x)"}),
            ("JAX", jnp.array(a), {"nanobind": "nb_jax(x)"}),
        ]
        for framework, x, peers in cases:
            for form, call in ("", "negative(x)"), (", by `dispatch!`", "negative_any(x)"):
                statements = {"dlbridge": call} | peers
                for statement in statements.values():
                    y = eval(statement, names | {"x": x})
                    assert type(y) is type(x) and np.array_equal(np.from_dlpack(y), -a), statement
                yield "op", f"{framework}, {size}{form}", statements, names | {"x": x}
    # A program's arguments are mostly new tensors, views and parameters, and not one tensor again and again.
    x = torch.ones(14, 7)
    for case, argument in ("on torch's result", "-x"), ("on its own result", "f(x)"), ("on a view", "x[1:]"):
        statements = {
            name: f"f({argument})".replace("f(", f"{f}(") for name, f in [("dlbridge", "negative"), ("tvm-ffi", "tvm")]
        }
        yield "op", f"torch, 13x7, {case}", statements, names | {"x": x}


def helpers() -> Iterator[Contest]:
    small, large = np.ones((4, 4), "f4"), np.ones((4096, 4096), "f4")
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    names = vars(contest) | {"np": np, "pickle": pickle, "load_file": safetensors.torch.load_file, "path": path}
    names |= {"small": small, "large": large, "rows": small.tolist(), "wide": large.astype("f8"), "out": large.copy()}
    names |= {"ours": contest.copy(large), "N": large.size, "small_out": small.copy()}
    cases = [
        ("`ArrayLike` that shares", "view_like(small)", {"rust-numpy": "view_like_rust_numpy(small)"}),
        ("`ArrayLike` from a 4x4 list", "view_like(rows)", {"rust-numpy": "view_like_rust_numpy(rows)"}),
        ("`ArrayLike` from 128 MiB of float64", "view_like(wide)", {"rust-numpy": "view_like_rust_numpy(wide)"}),
        ("`zeros`, 16 elements", "zeros(16)", {"NumPy": "np.zeros(16, 'f4')"}),
        ("`zeros`, 64 MiB, then filled", "zeros(N).fill(1)", {"NumPy": "np.zeros(N, 'f4').fill(1)"}),
        ("`from_shape_iter`, 64 MiB", "ones(N)", {"NumPy": "np.ones(N, 'f4')"}),
        ("`copy_from`, 4x4", "copy_to(small_out, small)", {"NumPy": "np.copyto(small_out, small)"}),
        ("`copy_from`, 64 MiB transposed", "copy_to(out, large.T)", {"NumPy": "np.copyto(out, large.T)"}),
        (
            "Pickle and unpickle, 64 MiB",
            "pickle.loads(pickle.dumps(ours))",
            {"NumPy": "pickle.loads(pickle.dumps(large))"},
        ),
        ("SmolLM2-135M into torch", "load_into_torch(path)", {"safetensors": "load_file(path)"}),
        ("SmolLM2-135M into Candle", "load_into_candle(path)", {"Candle": "load_by_candle(path)"}),
    ]
    for case, ours, peers in cases:
        yield "helper", case, {"dlbridge": ours} | peers, names


def beside_a_busy_thread() -> Iterator[tuple[str, dict[str, float]]]:
    """The mean time of a call alone, and while another thread runs Python. That one gets about half the time."""

    def mean(x: object) -> float:
        start, count = time.perf_counter(), 0
        while time.perf_counter() < start + 1:
            count += 100
            for _ in range(100):
                contest.view(x)
        return (time.perf_counter() - start) / count * 1e9

    def spin() -> None:
        while not stop.is_set():
            pass

    stop = threading.Event()
    for framework, x in ("NumPy", np.ones((4, 4), "f4")), ("torch", torch.ones(4, 4)), ("JAX", jnp.ones((4, 4), "f4")):
        alone, thread = mean(x), threading.Thread(target=spin)
        stop.clear()
        thread.start()
        busy = mean(x)
        stop.set()
        thread.join()
        yield f"A {framework} argument", {"alone": alone, "beside a busy Python thread": busy}


def calls() -> Iterator[Contest]:
    names = vars(contest) | {"Wrapper": Wrapper, "np_from": np.from_dlpack, "torch_from": torch.from_dlpack}
    names |= {"from_numpy": torch.from_numpy, "asarray": np.asarray}
    ours, dlpark = {"dlbridge": "view(x)"}, {"dlpark": "view_dlpark(x)"}
    small, large = np.ones((4, 4), "f4"), np.zeros((16384, 16384), "f4")
    cases: list[tuple[str, object, dict[str, str]]] = [
        ("NumPy array to a view", small, ours | dlpark | {"rust-numpy": "view_rust_numpy(x)"}),
        ("NumPy array to a view, 1 GiB", large, ours | dlpark | {"rust-numpy": "view_rust_numpy(x)"}),
        ("NumPy array to a mutable view", small, {"dlbridge": "view_mut(x)", "rust-numpy": "view_mut_rust_numpy(x)"}),
        ("NumPy bfloat16 array to a view", small.astype("bfloat16"), {"dlbridge": "view_bf16(x)"}),
        ("torch tensor to a view", torch.ones(4, 4), ours | dlpark | {"rust-numpy": "view_rust_numpy(x.numpy())"}),
        ("JAX array to a view", jnp.ones((4, 4), "f4"), ours | dlpark | {"rust-numpy": "view_rust_numpy(asarray(x))"}),
        ("PyArrow tensor to a view", pa.Tensor.from_numpy(small), ours | dlpark),
        ("Our own object to a view", contest.new_object(), ours | dlpark),
        (
            "New NumPy array out",
            None,
            {"dlbridge": "new_numpy()", "dlpark": "np_from(Wrapper(new_dlpark()))", "rust-numpy": "new_rust_numpy()"},
        ),
        (
            "New NumPy array out, by `.to_numpy()`",
            None,
            {"dlbridge": "new_object().to_numpy()", "dlpark": "np_from(Wrapper(new_dlpark()))"},
        ),
        (
            "New NumPy array out, by `np.from_dlpack`",
            None,
            {"dlbridge": "np_from(new_object())", "dlpark": "np_from(Wrapper(new_dlpark()))"},
        ),
        (
            "New torch tensor out",
            None,
            {
                "dlbridge": "new_torch()",
                "dlpark": "torch_from(Wrapper(new_dlpark()))",
                "dlpark (bare capsule)": "torch_from(new_dlpark())",
                "rust-numpy": "from_numpy(new_rust_numpy())",
            },
        ),
        (
            "New torch tensor out, by `.to_torch()`",
            None,
            {"dlbridge": "new_object().to_torch()", "dlpark": "torch_from(Wrapper(new_dlpark()))"},
        ),
        (
            "A 60 MB transposed tensor into Candle",
            torch.ones(3877, 3869).T,
            {"dlbridge": "into_candle(x)", "torch": "x.contiguous()"},
        ),
    ]
    for case, x, statements in cases:
        yield "call", case, statements, names | {"x": x}


def copies(wanted: str) -> Iterator[Contest]:
    for line in (Path(__file__).parents[1] / "cases.txt").read_text().splitlines()[1:]:
        case, dtypes, *fields = (field.strip() for field in line.split("|"))
        if wanted not in case:
            continue
        shape, steps, order = ([int(word) for word in field.split()] for field in fields)
        source, _, target = dtypes.partition(" ")
        whole = np.resize(np.arange(101).astype(source), shape)
        index: Any = (*(slice(None, None, step) for step in steps), ...)
        a = whole[index].transpose(order or range(len(shape)))
        names = vars(contest) | {"a": a, "dense": torch.contiguous_format, "to": getattr(torch, target or source)}
        if target:
            table, statements = (
                "cast any",
                {"dlbridge": f"cast(a, '{target}')", "NumPy": "a.astype(numpy_to, order='C')"},
            )
            by_torch, names["numpy_to"] = "t.to(to, memory_format=dense)", np.dtype(target)
        else:
            table = "copy dense" if a.flags.c_contiguous else "copy strided"
            statements, by_torch = {"dlbridge": "copy(a)", "NumPy": "a.copy()"}, "t.clone(memory_format=dense)"
        if min(steps, default=1) > 0:
            names["t"] = torch.from_numpy(a.view(f"i{a.itemsize}")).view(getattr(torch, source))
            statements["torch"] = by_torch
        yield f"python-{table} {a.nbytes}", case, statements, names


def nanoseconds(statements: dict[str, str], names: dict[str, Any]) -> dict[str, float]:
    """The best batch of each contender. They take turns, so that drift affects all alike."""
    timers = {contender: timeit.Timer(statement, globals=names) for contender, statement in statements.items()}
    best = {contender: min(timer.repeat(2, 1)) for contender, timer in timers.items()}
    for _ in range(9 if max(best.values()) < 0.2 else 2):
        for contender, timer in timers.items():
            time.sleep(0.02)  # Lets the last contender's threads stop spinning.
            number = max(1, round(0.03 / best[contender]))
            best[contender] = min(best[contender], timer.timeit(number) / number)
    return {contender: seconds * 1e9 for contender, seconds in best.items()}


def main(wanted: str = "") -> None:
    for contests in ops(), calls(), helpers(), copies(wanted):
        for table, case, statements, names in contests:
            if wanted in case or wanted == table:
                print(json.dumps([table, case, nanoseconds(statements, names)]), flush=True)
    if wanted in ("", "scale"):
        for case, times in beside_a_busy_thread():
            print(json.dumps(["scale", case, times]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
