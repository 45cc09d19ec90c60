"""One kernel for torch and CuPy, inside a CUDA graph too, and Candle on torch's memory."""

import cupy
import dlbridge_cuda as example
import torch

x = torch.arange(6.0, device="cuda").reshape(2, 3)
print("torch:", example.scale(x.T, 10))
print("CuPy:", repr(example.scale(cupy.arange(3, dtype="f4"), 10)))

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = example.scale(x + 1, 2)
x.fill_(4)
graph.replay()
print("a replayed graph:", y)
assert y.eq(10).all()

print("through Candle:", example.log_sum_exp(x))
torch.testing.assert_close(example.log_sum_exp(x), x.logsumexp(-1))
