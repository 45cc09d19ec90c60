"""Lends all-MiniLM-L6-v2's weights from PyTorch to Candle, and checks the result and the memory (Linux)."""

import ctypes
import gc
import re
import time
from pathlib import Path

import torch
from dlbridge_bert import Bert
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A bridge carries tensors from one framework to another.", "Nothing is copied."]


def resident_mib() -> float:
    """Anonymous memory only, since the first call also brings the libraries' code in from their files."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory would otherwise stay with the allocator.
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    model = AutoModel.from_pretrained(NAME).eval()
    # Loading maps the file, whose pages are not anonymous. Real copies are.
    model.load_state_dict({name: weight.clone() for name, weight in model.state_dict().items()}, assign=True)
    size = sum(weight.nbytes for weight in model.state_dict().values()) / 2**20
    tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(**tokens).last_hidden_state

    def difference(bert: Bert) -> float:
        return float((bert(tokens["input_ids"], tokens["attention_mask"]).to_torch() - expected).abs().max())

    before = resident_mib()
    lent = Bert(model.state_dict(), model.config.to_json_string())
    lending = resident_mib() - before
    copied = Bert(model.state_dict(), model.config.to_json_string(), copy=True)
    copying = resident_mib() - before - lending
    del copied
    print(f"weights: {size:.1f} MiB; lending adds {lending:.2f} MiB ({lending / size:.1%}), copying {copying:.1f} MiB")

    first = difference(lent)
    del model
    gc.collect()
    second = difference(lent)
    print(f"largest difference from PyTorch: {first:.1e}, and {second:.1e} after deleting the PyTorch model")

    before = resident_mib()
    del lent
    time.sleep(1)  # Lent memory comes back by itself, within this long.
    returned = before - resident_mib()
    print(f"deleting the Rust model gives back {returned:.1f} MiB")
    assert max(first, second) < 1e-4 and lending < 0.02 * size and returned > 0.9 * size


if __name__ == "__main__":
    main()
