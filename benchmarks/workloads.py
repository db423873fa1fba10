"""Seeded inputs that look like a detector's. The tests draw from here too."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

IMAGE = (800, 1344)  # height and width of a padded COCO image


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1)


def sparse_boxes(
    count: int,
    seed: int = 0,
    image: tuple[int, int] = IMAGE,
    sides: tuple[float, float] = (16, 256),
) -> Tensor:
    """Boxes spread evenly inside the image, of log-uniform size and aspect ratio up to 2."""
    random = torch.rand(count, 4, generator=generator(seed))
    side = sides[0] * (sides[1] / sides[0]) ** random[:, :1]
    stretch = 2 ** (random[:, 1:2] - 0.5)
    extent = torch.tensor([image[1], image[0]], dtype=torch.float32)
    sizes = torch.cat([side * stretch, side / stretch], 1).minimum(extent)
    return _corners(sizes / 2 + random[:, 2:] * (extent - sizes), sizes)


def clustered_boxes(
    count: int, seed: int = 0, objects: int | None = None, image: tuple[int, int] = IMAGE
) -> Tensor:
    """Jittered guesses at a few objects, as before NMS; by default 20 guesses an object."""
    return guesses(sparse_boxes(objects or math.ceil(max(count, 1) / 20), seed, image), count, seed)


def guesses(truth: Tensor, count: int, seed: int = 0) -> Tensor:
    """Jittered copies of boxes drawn from `truth`."""
    rng = generator(seed + 1)
    truth = truth[torch.randint(len(truth), (count,), generator=rng)]
    sizes = truth[:, 2:] - truth[:, :2]
    noise = torch.randn(count, 4, generator=rng)
    centres = truth[:, :2] + sizes * (0.5 + 0.1 * noise[:, :2])
    return _corners(centres, sizes * (0.15 * noise[:, 2:]).exp())


def overlapping_boxes(count: int, seed: int = 0) -> Tensor:
    """Near copies of one box: NMS keeps one."""
    jitter = torch.rand(count, 4, generator=generator(seed)) * 8
    return torch.tensor([300.0, 200.0, 600.0, 500.0]) + jitter


def scores(count: int, seed: int = 0) -> Tensor:
    return torch.rand(count, generator=generator(seed + 2))


def anchors(image: tuple[int, int] = IMAGE) -> Tensor:
    """An FPN's anchors: five levels, three aspect ratios; 268,569 for the default image."""
    levels = []
    for stride in (4, 8, 16, 32, 64):
        ys, xs = (torch.arange(0, side, stride, dtype=torch.float32) for side in image)
        centres = torch.cartesian_prod(ys, xs).flip(1).repeat_interleave(3, 0)
        stretch = torch.tensor([[2**0.5], [1.0], [2**-0.5]])
        sizes = (4 * stride * torch.cat([stretch, 1 / stretch], 1)).round() * 2
        levels.append(_corners(centres, sizes.repeat(len(centres) // 3, 1)))
    return torch.cat(levels)


def data_folder() -> Path | None:
    """The real inputs that RCNN_OPS_DATA names, if it is set."""
    name = os.environ.get("RCNN_OPS_DATA")
    if name and not Path(name).is_dir():
        raise NotADirectoryError(f"RCNN_OPS_DATA must name a folder, got {name}")
    return Path(name) if name else None


def real_detections(kind: str) -> list[dict[str, Tensor]]:
    """`boxes`, `scores` and `labels` before NMS for each "faces" or "coco" photo at hand."""
    folder = data_folder()
    files = sorted((folder / "detections" / kind).glob("*.npz")) if folder else []
    return [{key: torch.from_numpy(value) for key, value in np.load(f).items()} for f in files]


def name_of(dtype: torch.dtype) -> str:
    """The end of a row's label: nothing for float32."""
    return "" if dtype == torch.float32 else ", " + str(dtype).removeprefix("torch.")
