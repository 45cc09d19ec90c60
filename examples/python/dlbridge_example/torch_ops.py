"""The ops as torch's own, for autograd and `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from . import _ops

rms_norm = torch.library.custom_op(
    "dlbridge_example::rms_norm",
    _ops.rms_norm,
    mutates_args=(),
    schema="(Tensor x, Tensor weight, float eps) -> Tensor",
)
nms = torch.library.custom_op(
    "dlbridge_example::nms", _ops.nms, mutates_args=(), schema="(Tensor boxes, Tensor scores, float iou) -> Tensor"
)

# What each returns, without computing it.
rms_norm.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
nms.register_fake(lambda boxes, scores, iou: scores.new_empty(scores.shape, dtype=torch.bool))


def save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weight = ctx.saved_tensors
    scale = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    normed, weighted = x * scale, grad * weight
    grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return grad_x, (grad * normed).sum_to_size(weight.shape), None


rms_norm.register_autograd(backward, setup_context=save_inputs)
