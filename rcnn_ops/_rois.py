"""What the RoI ops share: their two forms of boxes, and a map's gradient."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling

from ._autograd import Rule
from ._op import define_op

# One value or two. TorchScript knows this type by its name, and makes a pair of a single value.
if TYPE_CHECKING:
    type BroadcastingList2[T] = T | Sequence[T]
else:
    BroadcastingList2 = torch.jit.annotations.BroadcastingList2

MAX_BOX_LISTS = 64  # kMaxBoxLists in csrc/roi/roi.h


def height_and_width(output_size: BroadcastingList2[int]) -> tuple[int, int]:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a bare test)
        if not hasattr(output_size, "__len__") or getattr(output_size, "ndim", 1) == 0:
            return output_size, output_size  # type: ignore[return-value]
    sizes: list[int] = output_size  # type: ignore[assignment]
    if len(sizes) != 2:
        raise ValueError(f"output_size must be an int or (height, width), got {sizes}")
    return sizes[0], sizes[1]


def boxes_and_counts(
    boxes: Tensor | list[Tensor], like: Tensor, columns: int = 4
) -> tuple[Tensor, list[int]]:
    """The boxes as the kernels take them: ``[K, 5]`` and no counts, or ``[K, 4]`` and each image's.

    ``like`` is the feature map, and ``columns`` counts one box's values. Wrong shapes raise
    AssertionError, as they do in torchvision.
    """
    counts: list[int] = []
    if isinstance(boxes, Tensor):
        _check_shape(boxes, columns + 1, "boxes must have shape [K")
        return boxes, counts
    if not torch.jit.is_scripting():
        _check_types(boxes, columns)
    for one in boxes:
        _check_shape(one, columns, "each tensor in boxes must have shape [L")
        if one.device != like.device:
            raise RuntimeError(
                f"input and boxes must be on one device, got {like.device} and {one.device}"
            )
    if not torch.jit.is_tracing() and like.dim() == 4 and len(boxes) > like.size(0):
        raise ValueError(
            f"boxes must hold at most one tensor for each of the {like.size(0)} images, "
            f"got {len(boxes)}"
        )
    if len(boxes) == 0:
        return like.new_empty(0, columns + 1), counts
    if not torch.jit.is_scripting():  # noqa: SIM102
        # A recorded graph would freeze the counts.
        if len(boxes) <= MAX_BOX_LISTS and not is_recording():
            joined = boxes[0] if len(boxes) == 1 else torch.cat(boxes)
            return joined, [one.shape[0] for one in boxes]
    return _with_image_indices(boxes), counts


@torch.jit.unused
def is_recording() -> bool:
    return is_compiling() or _is_tracing()


@torch.jit.unused
def _check_types(boxes: list[Tensor], columns: int) -> None:
    strangers = boxes if isinstance(boxes, (list, tuple)) else [boxes]
    for one in strangers:
        if not isinstance(one, Tensor):
            raise AssertionError(
                f"boxes must be a [K, {columns + 1}] tensor or a list of [L, {columns}] tensors, "
                f"got {type(one)}"
            )


def _check_shape(boxes: Tensor, columns: int, message: str) -> None:
    if not torch.jit.is_tracing() and (boxes.dim() != 2 or boxes.size(1) != columns):
        raise AssertionError(f"{message}, {columns}], got {list(boxes.shape)}")


def _with_image_indices(boxes: list[Tensor]) -> Tensor:
    joined = torch.cat(boxes)
    narrow = joined.is_floating_point() and joined.dtype != torch.float64
    dtype = torch.float32 if narrow else torch.float64  # half precision cannot count images
    images = [torch.full_like(one[:, :1], i, dtype=dtype) for i, one in enumerate(boxes)]
    return torch.cat([torch.cat(images), joined.to(dtype)], 1)


def describe(maps: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    """All that a backward pass needs of the maps: their sizes, and which are channels-last."""
    shapes = [size for one in maps for size in one.shape]
    return shapes, [1 if one.stride(1) < one.stride(3) else 0 for one in maps]


def empty_gradients(grad: Tensor, shapes: list[int], channels_last: list[int]) -> list[Tensor]:
    """Tensors with the sizes and strides of the gradients that `describe` asks for."""
    gradients = []
    for i, last in enumerate(channels_last):
        n, c, h, w = shapes[4 * i : 4 * i + 4]
        strides = (h * w * c, 1, w * c, c)
        gradients.append(
            grad.new_empty_strided((n, c, h, w), strides) if last else grad.new_empty(n, c, h, w)
        )
    return gradients


def define_linear_op(name: str, fake: Rule, onnx: Rule) -> Rule:
    """`define_op` for an op that is linear in one map, and for ``<name>_backward``.

    They take ``(input, height, width, *rest)`` and ``(grad, shape, channels_last, *rest)``, and are
    each other's gradient.
    """

    def save_map(args: Sequence[Any], output: Tensor) -> tuple[Any, ...]:
        shape, (channels_last,) = describe(args[:1])
        return (shape, bool(channels_last), *args[3:])

    def save_bins(args: Sequence[Any], output: Tensor) -> tuple[Any, ...]:
        return (*args[0].shape[2:], *args[3:])

    def fake_gradient(grad: Tensor, shape: list[int], channels_last: bool, *rest: Any) -> Tensor:
        return empty_gradients(grad, shape, [channels_last])[0]

    def of_map(needs: Sequence[bool], *args: Any) -> tuple[Tensor | None]:
        return (spread(*args) if needs[0] else None,)

    def of_bins(needs: Sequence[bool], *args: Any) -> tuple[Tensor | None]:
        return (pool(*args) if needs[0] else None,)

    pool = define_op(name, fake, backward=of_map, save=save_map, onnx=onnx)
    spread = define_op(f"{name}_backward", fake_gradient, backward=of_bins, save=save_bins)
    return pool
