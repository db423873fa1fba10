"""RoIAlign with bins that read more pixels than the CUDA kernel's tables hold at once."""

import pytest
import torch

from rcnn_ops import roi_align
from tests.helpers import assert_near
from tests.reference import roi as twin


# With 32 bins along an axis, a round holds 8 taps of each.
@pytest.mark.parametrize("sampling_ratio", [-1, 4, 5, 40])
@pytest.mark.parametrize("sides", [(3, 250), (290, 3), (330, 260)])
def test_bins_with_more_taps_than_a_round_holds_count_each_sample_once(
    device, sides, sampling_ratio
):
    height, width = sides
    maps = torch.randn(1, 2, height, width, dtype=torch.float64)
    whole, overhanging = [0, 0, 0, width, height], [0, -40.3, -9.1, 1.7 * width, 1.2 * height]
    inverted = [0, width - 0.7, height - 0.2, 0.4, 0.3]
    rois = torch.tensor([whole, overhanging, inverted], dtype=torch.float64)
    arguments = 32, 1.0, sampling_ratio, True
    actual = roi_align(maps.to(device), rois.to(device), *arguments)
    assert_near(actual, twin.roi_align(maps, rois, (32, 32), *arguments[1:]))


def test_a_long_row_pools_to_the_means_of_its_bins(device):
    row = torch.randn(1, 1, 1, 32 << 12, dtype=torch.float64)
    rois = torch.tensor([[0, 0, 0, row.shape[3], 1]], dtype=torch.float64)
    actual = roi_align(row.to(device), rois.to(device), (1, 32), aligned=True)
    assert_near(actual, row.view(1, 1, 1, 32, -1).mean(4))
