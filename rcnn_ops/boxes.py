"""Box utilities, with torchvision's signatures.

Each is written as tensor code, which serves any device and every way of saving a program, and
has a kernel that gives the same result for the usual inputs.
"""

# ruff: noqa: SIM102 (TorchScript skips a branch only under a bare `is_scripting` test)

from collections.abc import Sequence
from typing import Any

import torch
import torch.fx
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling, is_exporting

from ._library import CUDA_LOADED
from ._op import define_op, refuse_quantized

# The op's `map` and formats, as in csrc/box_utils/box_utils.h.
_AREA, _CONVERT, _CLIP = range(3)
_FORMATS = ("xyxy", "xywh", "cxcywh")
_BOX_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_BOX_DTYPES |= {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_MASK_DTYPES = _BOX_DTYPES | {torch.bool}
_MAX_DIMENSIONS = 9
# With fewer boxes, or on CUDA, torch.compile does better by fusing the tensor code.
_LEAST_COMPILED = 20_000


def box_area(boxes: Tensor, fmt: str = "xyxy") -> Tensor:
    """The areas of ``[..., 4]`` boxes in the format "xyxy", "xywh" or "cxcywh".

    Half precision gives float32 and integers give int64, so that no area overflows.
    """
    if fmt not in ("xyxy", "xywh", "cxcywh"):
        raise ValueError(f"fmt must be xyxy, xywh or cxcywh, got {fmt}")
    if not torch.jit.is_scripting():
        if _fits_box_kernel(boxes):
            return _map_boxes(boxes, _AREA, _FORMATS.index(fmt), 0)
    return _area(boxes, fmt)


def clip_boxes_to_image(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """``[..., 4]`` boxes as ``(x1, y1, x2, y2)``, clamped to an image of (height, width).

    Only coordinates strictly inside the image get a gradient.
    """
    height, width = size
    if not torch.jit.is_scripting():
        if type(height) is type(width) is int and _fits_box_kernel(boxes):
            return _map_boxes(boxes, _CLIP, height, width)
    return _clip(boxes, height, width)


def remove_small_boxes(boxes: Tensor, min_size: float) -> Tensor:
    """The indices of the ``[N, 4]`` boxes whose width and height are both at least ``min_size``."""
    if not torch.jit.is_scripting():
        if isinstance(min_size, (int, float)) and _fits_box_kernel(boxes, 0) and boxes.dim() == 2:
            return _remove_small_boxes(boxes, min_size)
    boxes = widened(boxes)
    shorter = torch.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1])
    return (shorter >= min_size).nonzero()[:, 0]


def masks_to_boxes(masks: Tensor) -> Tensor:
    """The float32 box around the non-zero pixels of each ``[N, H, W]`` mask; zeros if none.

    ``x2`` and ``y2`` are the last such column and row, not one past them.
    """
    if not torch.jit.is_scripting():
        if _fits_kernel(masks, _MASK_DTYPES) and masks.dim() == 3:
            return _masks_to_boxes(masks)
    return _mask_extents(masks)


def convert_upright(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    """`box_convert` between two different formats of "xyxy", "xywh" and "cxcywh"."""
    if not torch.jit.is_scripting():
        if _fits_box_kernel(boxes):
            return _map_boxes(boxes, _CONVERT, _FORMATS.index(in_fmt), _FORMATS.index(out_fmt))
    return _convert(boxes, in_fmt, out_fmt)


@torch.fx.wrap
def widened(boxes: Tensor) -> Tensor:
    """``boxes`` in a type where sums and products neither wrap nor lose digits."""
    if boxes.is_quantized:
        refuse_quantized()
    if not boxes.is_floating_point():
        return boxes.long()
    return boxes if boxes.dtype == torch.float64 else boxes.float()


def _fits_kernel(tensor: Any, dtypes: set[torch.dtype]) -> bool:
    if is_compiling():
        # On torch 2.11, `is_exporting()` is true under torch.compile too; 2.16 has no such flag.
        exporting = is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
        if exporting or type(tensor) is not Tensor:
            return False
    elif not isinstance(tensor, Tensor) or _is_tracing() or tensor._python_dispatch:  # type: ignore[attr-defined]
        return False
    return tensor.dtype in dtypes and (tensor.is_cpu or (CUDA_LOADED and tensor.is_cuda))


def _fits_box_kernel(boxes: Any, least_compiled: int = _LEAST_COMPILED) -> bool:
    if not _fits_kernel(boxes, _BOX_DTYPES):
        return False
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports sympy

        if not (boxes.is_cpu and statically_known_true(boxes.numel() >= 4 * least_compiled)):
            return False
    shape = boxes.shape
    return 0 < len(shape) <= _MAX_DIMENSIONS and shape[-1] == 4


def _area(boxes: Tensor, fmt: str) -> Tensor:
    boxes = widened(boxes)
    if fmt != "xyxy":
        return boxes[..., 2] * boxes[..., 3]
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _clip(boxes: Tensor, height: int, width: int) -> Tensor:
    wide = widened(boxes)
    is_x = torch.arange(boxes.shape[-1], device=boxes.device) % 2 == 0
    limits = torch.where(is_x, width, height).to(wide.dtype)
    # The gradient of `clamp` on an edge depends on the version of torch.
    clamped = wide.detach().clamp(min=0).clamp(max=limits)
    return torch.where((wide > 0) & (wide < limits), wide, clamped).to(boxes.dtype)


@torch.fx.wrap
def _convert(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    if boxes.dim() == 0 or boxes.shape[-1] != 4:
        raise ValueError(f"{in_fmt} boxes must have shape [..., 4], got {list(boxes.shape)}")
    floating = boxes.is_floating_point()
    x, y, a, b = (widened(boxes) if floating else widened(boxes).double()).unbind(-1)
    (x1, x2), (y1, y2) = _edges(x, a, in_fmt), _edges(y, b, in_fmt)
    if out_fmt == "xyxy":
        result = torch.stack([x1, y1, x2, y2], -1)
    elif out_fmt == "xywh":
        result = torch.stack([x1, y1, x2 - x1, y2 - y1], -1)
    else:
        result = torch.stack([(x1 + x2) * 0.5, (y1 + y2) * 0.5, x2 - x1, y2 - y1], -1)
    if floating:
        return result.to(boxes.dtype)
    return result.float() if "cxcywh" in (in_fmt, out_fmt) else result.long().to(boxes.dtype)


def _edges(first: Tensor, second: Tensor, fmt: str) -> tuple[Tensor, Tensor]:
    if fmt == "cxcywh":
        return first.sub(second, alpha=0.5), first.add(second, alpha=0.5)
    return first, first + second if fmt == "xywh" else second


@torch.fx.wrap
def _mask_extents(masks: Tensor) -> Tensor:
    if masks.numel() == 0:
        return torch.zeros(masks.shape[0], 4, dtype=torch.float32, device=masks.device)
    if masks.dim() != 3:
        raise ValueError(f"masks must have shape [N, H, W], got {list(masks.shape)}")
    pixels = masks.to(torch.bool).to(torch.uint8)  # amax on bytes is vectorised; any is not
    x1, x2 = _first_and_last(pixels.amax(1))
    y1, y2 = _first_and_last(pixels.amax(2))
    return torch.stack([x1, y1, x2, y2], 1).float()


def _first_and_last(occupied: Tensor) -> tuple[Tensor, Tensor]:
    positions = torch.arange(occupied.shape[1], device=occupied.device)
    return occupied.to(torch.int32).argmax(1), (occupied * positions).amax(1)


def _plain(boxes: Tensor, job: int, first: int, second: int) -> Tensor:
    if job == _AREA:
        return _area(boxes, _FORMATS[first])
    if job == _CONVERT:
        return _convert(boxes, _FORMATS[first], _FORMATS[second])
    return _clip(boxes, first, second)


def _fake_map(*args: Any) -> Tensor:
    result = _plain(*args)
    return result.new_empty(result.shape)


def _backward(needs: Sequence[bool], grad: Tensor, *args: Any) -> tuple[Tensor]:
    return (_map_boxes_backward(grad, *args),)


def _fake_indices(boxes: Tensor, min_size: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _fake_mask_boxes(masks: Tensor) -> Tensor:
    return masks.new_empty(masks.shape[0], 4, dtype=torch.float32)


_map_boxes = define_op("map_boxes", _fake_map, backward=_backward, plain=_plain)
_map_boxes_backward = define_op("map_boxes_backward", lambda _, b, *args: b.new_empty(b.shape))
_remove_small_boxes = define_op("remove_small_boxes", _fake_indices, differentiable=False)
_masks_to_boxes = define_op("masks_to_boxes", _fake_mask_boxes, differentiable=False)
