"""Inputs and comparisons that the RoI tests share."""

import torch

from tests.helpers import assert_near, gradients

LAYOUTS = [torch.contiguous_format, torch.channels_last]

# (map shape, RoIs, output size), on both sides of what the kernels switch on.
CASES = [
    ((1, 1, 1, 1), 2, (1, 1)),
    ((2, 7, 9, 7), 300, (1, 1)),  # no tap tables; channels in threes, then alone
    ((1, 40, 9, 7), 5, (1, 1)),  # the fewest channels that repay tap tables
    ((2, 3, 9, 7), 5, (2, 3)),  # fewer channels, pixels and bins than a vector has lanes
    ((2, 3, 9, 17), 3, (12, 12)),  # slabs of less than a cell for each pixel
    ((2, 3, 30, 37), 9, (2, 3)),  # RoIPool's lanes run along rows
    ((1, 16, 20, 30), 3, (7, 7)),  # each RoI packs its own pixels, or reads in place
    ((1, 21, 10, 12), 70, (7, 7)),  # a shared slab; a partial cell; several batches of parts
    ((3, 12, 13, 17), 9, (14, 9)),  # several parts for each RoI
    ((1, 136, 9, 10), 3, (3, 3)),  # several slices of channels
    ((1, 2, 6, 700), 3, (2, 1)),  # gathered columns; bins with several rounds of taps
    ((1, 2, 300, 270), 1, (1, 2)),  # several bands; rounds on both axes
    ((1, 5, 12, 12), 2, (35, 40)),  # several tiles of bins
    ((1, 5, 140, 115), 24, (9, 3)),  # few channels on a large map
    ((2, 4, 8, 8), 270, (1, 2)),  # several runs of parts; planning on two threads
]


def ramp(device):
    return torch.arange(1.0, 37, device=device).view(1, 1, 6, 6)


def random_rois(count, shape):
    """Boxes of all sizes on a map of `shape`, some over its edges; the first covers it."""
    images, _, height, width = shape
    extent = torch.tensor([width, height])
    corners = (torch.rand(count, 2) * 1.2 - 0.2) * extent
    boxes = torch.cat([corners, corners + torch.rand(count, 2) ** 2 * extent], 1)
    boxes[:1] = torch.tensor([0.3, 0.1, width - 0.2, height - 0.4])
    return torch.cat([torch.randint(images, (count, 1)), boxes], 1)


def turned(rois, degrees):
    """Rows that end in two corners, as rows that end in a centre, two sides and an angle."""
    low, high = rois[:, -4:-2], rois[:, -2:]
    angles = torch.zeros_like(rois[:, :1]) + torch.as_tensor(degrees).to(rois).view(-1, 1)
    return torch.cat([rois[:, :-4], (low + high) / 2, high - low, angles], 1)


def assert_pools_alike(ours, reference, device, features, rois, *args, rounding=2e-6):
    """Outputs and gradients agree, to `rounding` of the largest. The reference runs on the CPU."""
    actual = gradients(lambda x: ours(x, rois.to(device), *args), features.to(device))
    expected = gradients(lambda x: reference(x, rois, *args), features)
    for one, other in zip(actual, expected, strict=True):
        assert_near(one, other, rtol=0, atol=rounding * max(other.abs().max().item(), 1))
