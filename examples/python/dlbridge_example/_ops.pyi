from typing import Any

from ._dlbridge import ArrayLike, TensorLike
from ._dlbridge import Tensor as Tensor

__all__ = ["Tensor", "nms", "rms_norm"]

def rms_norm(x: TensorLike, weight: TensorLike, eps: float = 1e-6, *, out: TensorLike | None = None) -> Any: ...
def nms(boxes: ArrayLike, scores: ArrayLike, iou: float, *, out: TensorLike | None = None) -> Any: ...
