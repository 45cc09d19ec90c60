"""Ops for NumPy, torch and JAX. `torch_ops` and `jax_ops` have forms that those can differentiate or compile."""

from ._ops import nms, rms_norm

__all__ = ["nms", "rms_norm"]
