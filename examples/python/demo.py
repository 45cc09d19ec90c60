"""One extension, called with NumPy, torch and JAX."""

import jax.numpy as jnp
import numpy as np
import torch
from dlbridge_example import nms, rms_norm

x = np.array([[3.0, 4.0], [1.0, 1.0]])
print(repr(rms_norm(x, np.ones(2))))
print(repr(rms_norm(torch.tensor(x, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16))))
print(repr(rms_norm(jnp.array(x, "float16"), jnp.ones(2, "float16"))))

assert rms_norm(x, np.full(2, 10.0), out=x) is x
print("in place:", x[1])

keep = nms(torch.tensor([[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]]), [0.8, 0.9, 0.1], iou=0.5)
print("boxes to keep:", keep)
assert keep.tolist() == [False, True, True]

try:
    rms_norm(x, np.ones(3))
except ValueError as error:
    print("a wrong shape:", error)
