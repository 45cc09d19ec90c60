"""The op library in examples/python, as installed by `scripts/demo`."""

import pathlib
import shutil
import subprocess
import sys

import dlbridge_example as example
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from dlbridge_example import jax_ops, torch_ops

SOURCE = pathlib.Path(__file__).parents[2] / "examples/python"
BOXES, SCORES, KEPT = [[0, 0, 10, 10], [1, 1, 10, 10], [0, 0, 10, 4]], [0.75, 1, 0.5], [False, True, True]
FRAMEWORKS = {
    "NumPy": lambda values, dtype: np.array(values, jnp.dtype(dtype)),
    "torch": lambda values, dtype: torch.tensor(values, dtype=getattr(torch, dtype)),
    "JAX": jnp.array,
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_each_op_takes_four_dtypes_of_three_frameworks(framework, dtype):
    def make(values):
        return FRAMEWORKS[framework](values, dtype)

    x = make([[1, -2], [7, 2]]).T
    y = example.rms_norm(x, make([5, 10]))
    assert (type(y), y.dtype) == (type(x), x.dtype)
    np.testing.assert_allclose(y.tolist(), [[1, 14], [-5, 10]], rtol=1e-6)
    keep = example.nms(make(BOXES), make(SCORES), 0.5)
    assert type(keep) is type(x) and keep.tolist() == KEPT
    if framework != "JAX":
        assert example.rms_norm(x, make([5, 10]), out=x) is x and x.tolist() == y.tolist()


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="float16, bfloat16, float32 or float64, found int64"):
        example.rms_norm(np.ones(2, int), np.ones(2))
    with pytest.raises(ValueError, match=r"`scores` to have shape \[3\], found \[1\]"):
        example.nms(BOXES, [1], 0.5)
    assert example.rms_norm(np.ones((2, 0)), np.ones(0)).shape == (2, 0)


def test_torch_differentiates_checks_and_compiles_the_ops():
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3, 5), (5,)])
    boxes, scores = torch.tensor(BOXES).float(), torch.tensor(SCORES)
    assert torch.autograd.gradcheck(torch_ops.rms_norm, (x, weight, 1e-6))
    torch.library.opcheck(torch_ops.rms_norm, (x.transpose(0, 1).detach().requires_grad_(), weight, 1e-6))
    torch.library.opcheck(torch_ops.nms, (boxes, scores, 0.5))

    @torch.compile(fullgraph=True)
    def model(x):
        return torch_ops.rms_norm(x, weight, 1e-6), torch_ops.nms(boxes, scores, 0.5)

    (ours, keep), theirs = model(x), torch.nn.functional.rms_norm(x, [5], weight, 1e-6)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (ours, theirs)))
    assert keep.tolist() == KEPT


def test_jax_compiles_and_maps_the_ops():
    x, weight = jnp.array([[1, 7], [-2, 2]], "bfloat16"), jnp.array([5, 10], "bfloat16")
    for rms_norm in jax.jit(jax_ops.rms_norm, static_argnums=2), jax.vmap(jax_ops.rms_norm, (0, None)):
        assert rms_norm(x, weight).tolist() == [[1, 14], [-5, 10]]
    assert jax.jit(lambda boxes: jax_ops.nms(boxes, jnp.array(SCORES), 0.5))(jnp.array(BOXES)).tolist() == KEPT


@pytest.mark.parametrize("stub", ["shipped", "generated"])
def test_mypy_takes_tensors_and_rejects_a_string(tmp_path, stub):
    package = shutil.copytree(SOURCE / "dlbridge_example", tmp_path / "dlbridge_example")
    if stub == "generated":
        subprocess.run(["maturin", "generate-stubs", "--out", tmp_path / "out"], cwd=SOURCE, check=True)
        (generated,) = (tmp_path / "out").rglob("*.pyi")
        assert "x: TensorLike" in generated.read_text() and "boxes: ArrayLike" in generated.read_text()
        shutil.copy(generated, package / "_ops.pyi")
    (tmp_path / "user.py").write_text(
        "import array, numpy as np, dlbridge_example as example\n"
        "example.rms_norm(np.ones(2), array.array('d', [1, 2]))\n"
        "example.nms([[0, 0, 1, 1]], np.ones(1), 0.5)\n"
        "example.rms_norm('text', np.ones(2))\n"
        "example.nms('text', [1], 0.5)\n"
    )
    report = subprocess.run(
        [sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert [line.split(": ")[0] for line in report.splitlines() if ": error" in line] == ["user.py:4", "user.py:5"], (
        report
    )
