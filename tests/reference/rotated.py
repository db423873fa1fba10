"""Rotated IoU by shapely's float64 polygon clipping."""

import numpy as np
import pytest
import torch

GRID = 2.0**-34  # without snapping, shapely can miss the overlap of nearly identical polygons


def corners(boxes, fmt="cxcywhr"):
    """`[..., 4, 2]` in float64, clockwise from the top left."""
    boxes = boxes.detach().cpu().double()
    if fmt == "xyxyxyxy":
        return boxes.unflatten(-1, (4, 2))
    radians = boxes[..., 4].fmod(360).deg2rad()
    top = boxes[..., 2:3] * torch.stack([radians.cos(), -radians.sin()], -1)
    left = boxes[..., 3:4] * torch.stack([radians.sin(), radians.cos()], -1)
    first = boxes[..., :2] - (top + left) / 2 * (fmt == "cxcywhr")
    return torch.stack([first, first + top, first + top + left, first + left], -2)


def box_iou(boxes1, boxes2, fmt="cxcywhr"):
    shapely = pytest.importorskip("shapely")
    a = shapely.polygons(corners(boxes1, fmt).numpy())[..., :, None]
    b = shapely.polygons(corners(boxes2, fmt).numpy())[..., None, :]
    overlap = shapely.area(shapely.intersection(a, b, grid_size=GRID))
    return torch.from_numpy(np.array(overlap / (shapely.area(a) + shapely.area(b) - overlap)))


def greedy(ious, scores, iou_threshold, idxs=None):
    """NMS on a matrix of IoUs."""
    beats = ious.cpu() > iou_threshold
    if idxs is not None:
        beats &= (idxs[:, None] == idxs).cpu()
    beats, beaten, kept = beats.numpy(), np.zeros(len(scores), bool), []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not beaten[index]:
            kept.append(index)
            beaten |= beats[index]
    return torch.tensor(kept, dtype=torch.int64)
