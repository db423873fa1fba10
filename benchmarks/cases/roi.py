import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torchvision
from torch import Tensor

import rcnn_ops

from .. import workloads
from ..case import Case, Draw, Op, Settings
from ..peers import pair, roi_rows

STRIDES = (4, 8, 16, 32)
LARGE = (200, 400)  # the sides of objects that fill much of a photo
NCHW, NHWC = torch.contiguous_format, torch.channels_last


def pixels_read(maps: Tensor, boxes: Any, size: Any, scale: float = 1.0, *options: int) -> int:
    """The bytes under the boxes, or under their samples if those are fewer; at most the map's."""
    rois = roi_rows(boxes).float().cpu()
    sides = (rois[:, 3:5] - rois[:, 1:3]).abs() * scale + 1
    if options and options[0] > 0:
        sides = sides.minimum(2 * options[0] * torch.tensor(pair(size)[::-1]))
    return min(maps.nbytes, int(sides.prod(1).sum()) * maps.shape[1] * maps.element_size())


@functools.cache
def _pooler(library: Any, levels: int, size: int, ratio: int, *image: int) -> Any:
    """One for each image size, since torchvision's keeps the scales that it first infers."""
    return library.MultiScaleRoIAlign([str(level) for level in range(levels)], size, ratio)


def _pyramid(
    library: Any, maps: list[Tensor], boxes: list[Tensor], size: int, ratio: int, image: Any
) -> Tensor:
    named = {str(level): one for level, one in enumerate(maps)}
    return _pooler(library, len(maps), size, ratio, *image)(named, boxes, [image] * len(boxes))


def _op(name: str, tolerance: float) -> Op:
    functions = getattr(rcnn_ops, name), getattr(torchvision.ops, name)
    return Op(name, *functions, tolerance, bytes_read=pixels_read, patched=True)


ALIGN, POOL = _op("roi_align", 2e-6), _op("roi_pool", 0)
PYRAMID = Op(
    "multiscale_roi_align",
    functools.partial(_pyramid, rcnn_ops),
    functools.partial(_pyramid, torchvision.ops),
    2e-6,
    bytes_read=lambda maps, boxes, size, ratio, image: min(
        sum(one.nbytes for one in maps), pixels_read(maps[0], boxes, size, 1 / STRIDES[2], ratio)
    ),
    patched=True,
)
OPS = ALIGN, PYRAMID, POOL


def feature_map(shape: tuple[int, ...], layout: torch.memory_format, seed: int) -> Tensor:
    values = torch.rand(shape, generator=workloads.generator(seed)) - 0.5
    return values.contiguous(memory_format=layout)


def row(
    op: Op,
    count: int,
    channels: int,
    goal: float | None = None,
    *,
    seed: int,
    layout: torch.memory_format = NCHW,
    dtype: torch.dtype = torch.float32,
    backward: bool = False,
    ratio: int = 2,
    size: int = 7,
    images: int = 1,
    image: tuple[int, int] = workloads.IMAGE,
    stride: int = 16,
    sides: tuple[float, float] = (32, 640),  # of all sizes, so that every level gets some
    objects: int | None = None,  # in each image, with all RoIs piled on them, as in training
) -> Case:
    def level(stride: int) -> Tensor:
        shape = images, channels, image[0] // stride, image[1] // stride
        return feature_map(shape, layout, seed).to(dtype)

    boxes = workloads.sparse_boxes(count, seed, image, sides)
    if objects:
        piles = workloads.sparse_boxes(objects * images, seed, image, sides).split(objects)
        boxes = torch.cat([workloads.guesses(pile, count // images, seed) for pile in piles])
    boxes = boxes.to(torch.promote_types(dtype, torch.float32))
    lists = list(boxes.tensor_split(images))
    args: tuple[Any, ...]
    if op is PYRAMID:
        args = [level(stride) for stride in STRIDES], lists, size, ratio, image
    else:
        args = level(stride), roi_rows(lists), size, 1 / stride, *[ratio] * (op is ALIGN)
    label = f"{count} RoIs x {channels}" + f" to {size} x {size}" * (size != 7)
    label += f", {images} images" * (images > 1) + f", stride {stride}" * (stride != 16)
    label += f", {sides[0]} to {sides[1]} px" * (sides[0] >= LARGE[0] and not objects)
    label += f", piled on {objects}" * bool(objects)
    if op is not POOL and ratio != 2:
        label += ", adaptive" if ratio < 0 else f", ratio {ratio}"
        # torchvision adds a bin's many samples one after another, which rounds more.
        op = replace(op, tolerance=10 * op.tolerance)
    label += ", channels_last" * (layout == NHWC) + workloads.name_of(dtype)
    return Case(op, label, args, goal, gradients=int(backward))


def cases(settings: Settings) -> Iterator[Case]:
    align, pyramid, pool = (functools.partial(row, op, seed=settings.seed) for op in OPS)
    whole_images: dict[str, Any] = {"stride": 1, "sides": (16, 256)}
    training: dict[str, Any] = {"images": 2, "objects": 2, "sides": LARGE, "backward": True}
    mixed_precision: dict[str, Any] = {"layout": NHWC, "dtype": torch.float16}
    yield align(10, 256, 3)
    yield align(1000, 256, 12)
    yield align(1000, 256, 15, backward=True)
    if not settings.quick:
        yield align(1000, 256, 12, layout=NHWC)
        yield align(1000, 256, **mixed_precision)
        yield align(1000, 256, 12, ratio=-1)
        yield align(1000, 256, 12, ratio=-1, layout=NHWC)
        yield align(1000, 256, 15, ratio=-1, layout=NHWC, backward=True)
        yield align(1024, 256, **training)
        yield align(2048, 256, images=16, backward=True)
        yield align(128, 1024, ratio=-1, size=14)  # a C4 backbone's single map
        yield align(128, 1024, ratio=-1, size=14, backward=True)
        yield align(128, 1, 2, ratio=-1, size=28, images=4, **whole_images)  # mask targets
        yield align(128, 1, ratio=-1, size=28, images=4, stride=1, sides=LARGE)
    yield align(100, 3, 2, ratio=1, size=32, **whole_images)  # crops
    yield pyramid(1000, 256, 12)
    if not settings.quick:
        yield pyramid(1000, 256, 12, layout=NHWC)
        yield pyramid(1000, 256, **mixed_precision)
        yield pyramid(1000, 256, 15, backward=True)
        yield pyramid(1024, 256, **training)
        yield pyramid(1024, 256, **training, **mixed_precision)
        yield pyramid(2048, 256, images=16, image=(512, 512), sides=(32, 400), backward=True)
        yield pyramid(100, 256, size=14)  # the mask head
        yield pyramid(256, 256, size=14, **training)
    yield pool(300, 512, 22)
    if not settings.quick:
        yield pool(300, 512, 22, layout=NHWC)
        yield pool(300, 512, backward=True)
        yield pool(256, 512, **training)
        yield pool(100, 1, 2, size=1, **whole_images)
        yield pool(100, 256, size=1, stride=8, sides=LARGE)


def draw_shape(
    choose: Draw, stride: int | None, whole_pixels: bool, position_sensitive: bool = False
) -> dict[str, Any]:
    """Arguments for `row`: any shape whose maps, and whose samples, number under 16 million."""
    stride = stride or choose.choice([1, 4, 8, 16, 32])
    while True:
        planes = choose.choice([3, 256, choose.size(1, 2048), choose.size(1, 2048)])
        count, size, images = choose.size(1, 10_000), choose.size(1, 28), choose.size(1, 64)
        channels = planes // size**2 if position_sensitive else planes
        height, width = (32 * choose.size(4, 42) for _ in range(2))
        largest, ratio = choose.size(32, 640), choose.choice([-1, -1, 1, 2, 2, 4])
        samples = max(size * max(ratio, 1), (ratio < 0 or whole_pixels) * largest / 3 / stride) ** 2
        values = max(planes * images * height * width / stride**2, channels * count * samples)
        if channels and values < 2**24:
            break
    return {
        "count": count,
        "channels": channels,
        "seed": choose.tensor_seed(),
        "layout": choose.choice([NCHW, NHWC]),
        "dtype": choose.dtype(),
        "backward": choose.random() < 0.4,
        "ratio": ratio,
        "size": size,
        "images": images,
        "image": (height, width),
        "stride": stride,
        "sides": (16, largest),
    }


def draw(op: Op, choose: Draw) -> Case:
    return row(op, **draw_shape(choose, STRIDES[0] if op is PYRAMID else None, op is POOL))
