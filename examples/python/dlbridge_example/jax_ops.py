"""The ops as JAX callbacks, for `jax.jit` and `jax.vmap`."""

from functools import partial

import jax

from . import _ops


def rms_norm(x: jax.Array, weight: jax.Array, eps: float = 1e-6) -> jax.Array:
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(partial(_ops.rms_norm, eps=eps), result, x, weight, vmap_method="sequential")


def nms(boxes: jax.Array, scores: jax.Array, iou: float) -> jax.Array:
    result = jax.ShapeDtypeStruct(scores.shape, bool)
    return jax.pure_callback(partial(_ops.nms, iou=iou), result, boxes, scores, vmap_method="sequential")
