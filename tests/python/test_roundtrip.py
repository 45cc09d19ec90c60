"""The `roundtrip` example, as built by `scripts/test`."""

import pathlib
import subprocess

import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

EXAMPLE = pathlib.Path(__file__).parents[2] / "target/release/examples/roundtrip"


def run(*arguments):
    return subprocess.run([EXAMPLE, *arguments], capture_output=True, text=True)


def test_the_built_in_data_says_what_shared_and_what_copied():
    rows = {line.split()[-1]: line for line in run().stdout.splitlines()}
    assert rows["weights"].startswith("bfloat16") and rows["weights"].count("shared") == 4
    assert rows["transposed"].count("copied") == 1


def test_it_answers_help_and_refuses_other_flags():
    assert run("--help").returncode == 0 and run("--help").stdout.startswith("Usage: roundtrip")
    assert run("--fast").returncode == 1 and "--help" in run("--fast").stderr


def test_a_real_checkpoint_comes_back_without_a_copy():
    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    result, count = run(path), len(safetensors.torch.load_file(path))
    assert result.returncode == 0 and result.stdout.endswith(f"{count} tensors came back bit for bit\n")
    assert result.stdout.count("shared") == 4 * count


def test_every_kind_of_entry_goes_round(tmp_path):
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.uint64, torch.float8_e5m2, torch.complex64]
    tensors = {str(dtype): torch.arange(3).to(dtype) for dtype in dtypes} | {
        "empty": torch.ones(0, 2),
        "0-d": torch.ones(()),
    }
    safetensors.torch.save_file(tensors, tmp_path / "mixed.safetensors")
    assert run(tmp_path / "mixed.safetensors").stdout.endswith("8 tensors came back bit for bit\n")


@pytest.mark.parametrize(
    "contents", [None, b"", b"not a checkpoint", safetensors.torch.save({"x": torch.ones(9)})[:-5]]
)
def test_a_missing_or_damaged_file_is_a_one_line_error(tmp_path, contents):
    path = tmp_path / "model.safetensors"
    if contents is not None:
        path.write_bytes(contents)
    result = run(path)
    assert (
        result.returncode == 1 and result.stdout == "" and result.stderr.count("\n") == 1 and str(path) in result.stderr
    )
