"""safetensors files, into torch and Candle."""

import pathlib
import re

import probe
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])


def bits(x):
    return x.reshape(-1).view(torch.uint8)


def test_every_dtype_that_torch_saves_comes_back_shared_and_a_write_stays_out_of_the_file(tmp_path):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    saved = {name: (torch.arange(32).byte() % 2).view(getattr(torch, name)).reshape(2, -1) for name in names.split()}
    safetensors.torch.save_file(saved, path := tmp_path / "all.safetensors")
    contents = path.read_bytes()
    for name, tensor in probe.ops.load(path).items():
        x, expected = tensor.to_torch(copy=False), saved.pop(name)
        assert (x.dtype, x.shape) == (expected.dtype, expected.shape) and torch.equal(bits(x), bits(expected))
        bits(x).fill_(1)
    assert not saved and path.read_bytes() == contents


def test_a_model_goes_to_torch_and_to_candle_with_no_copy():
    path = pathlib.Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    probe.arange(1).to_torch()
    before, tensors = anonymous_bytes(), probe.ops.load(path)
    weights, model = {name: tensor.to_torch() for name, tensor in tensors.items()}, probe.programs.Model(tensors)
    assert all(bits(weight).max() > 0 for weight in weights.values())
    assert anonymous_bytes() - before < 0.02 * path.stat().st_size
    expected = safetensors.torch.load_file(path)
    assert weights.keys() == expected.keys() and all(torch.equal(weights[name], expected[name]) for name in weights)
    assert model.sum("model.norm.weight") == pytest.approx(expected["model.norm.weight"].float().sum().item())


def test_a_real_misaligned_file_is_right_in_torch_and_in_candle():
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    tensors, expected = probe.ops.load(path), safetensors.torch.load_file(path)
    assert any(probe.facts(tensor).address % tensor.dtype.itemsize for tensor in tensors.values())
    model = probe.programs.Model(tensors)
    for name, tensor in tensors.items():
        assert torch.equal(tensor.to_torch(), expected[name])
        assert model.sum(name) == pytest.approx(expected[name].double().sum().item(), rel=1e-2, abs=1e-2)
