"""The paths of the CUDA backward pass that RoIAlign and rotated RoIAlign share."""

import math

import pytest
import torch

from rcnn_ops import multiscale_roi_align, roi_align, roi_align_rotated
from tests.helpers import assert_identical, assert_near, gradients
from tests.reference import roi as twin
from tests.roi_helpers import LAYOUTS, assert_pools_alike, random_rois, turned


def rotated(function):
    return lambda maps, rois, *args: function(maps, turned(rois, 37 * rois[:, 1]), *args)


@pytest.fixture(params=["upright", "rotated"])
def pools(request):
    """The op and its twin."""
    if request.param == "upright":
        return roi_align, twin.roi_align
    return rotated(roi_align_rotated), rotated(twin.roi_align_rotated)


def pile(count, image, box):
    """Jittered copies of a box."""
    return torch.tensor([image, *box]) + torch.rand(count, 5) * torch.tensor([0, 1, 1, 1, 1])


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [3, 24, 40, 70, 134])  # each size of team; a second slice
def test_crowded_usual_and_empty_patches_match_the_twin(device, pools, channels, layout):
    features = torch.randn(2, channels, 11, 21, dtype=torch.float64).to(memory_format=layout)
    rois = torch.cat([pile(30, 1, [15, 5, 20, 10]), pile(1, 0, [1, 1, 5, 6])]).double()
    assert_pools_alike(*pools, device, features, rois, (7, 7), 1.0, 2, rounding=1e-13)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 12, 7, 11), (1, 264, 7, 11), (1, 3, 7, 2200)])
def test_a_pile_in_half_precision_is_the_float32_result_rounded_once(device, shape, dtype, layout):
    features = torch.zeros(shape, device=device).to(memory_format=layout)
    rois = pile(24, 0, [2, 1, 8, 5]).to(device)
    half, full = (
        gradients(lambda x: roi_align(x, rois, 7, 1.0, 2), features.to(one))[1]
        for one in (dtype, torch.float32)
    )
    assert_identical(half, full.to(dtype))


def test_a_small_roi_with_many_bins_matches_the_twin(device, pools):
    features, rois = torch.randn(1, 9, 6, 7, dtype=torch.float64), pile(2, 0, [1, 1, 3, 3]).double()
    assert_pools_alike(*pools, device, features, rois, (28, 28), 1.0, 2, rounding=1e-13)


@pytest.mark.parametrize("shape", [(1, 2, 6, 7), (1, 2, 2, 4300)])  # the second is an image
def test_more_rois_on_a_patch_than_a_block_lists_at_once_all_count(device, shape):
    features, rois = torch.randn(shape, dtype=torch.float64), pile(1100, 0, [1, 0, 4, 1]).double()
    arguments = features, rois, (1, 2), 1.0, 1
    assert_pools_alike(roi_align, twin.roi_align, device, *arguments, rounding=1e-13)


def test_rois_after_more_runs_than_a_warp_tests_at_once_reach_their_image(device):
    counts = torch.tensor([8200, 3, 300])
    rois = pile(int(counts.sum()), 0, [0, 0, 1, 1]).double()
    rois[:, 0] = torch.arange(3).repeat_interleave(counts)
    maps = torch.zeros(3, 1, 3, 3, dtype=torch.float64, device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(roi_align(maps, rois.to(device), 1, 1.0, 1).sum(), maps)
    assert_near(grad.sum((1, 2, 3)), counts)


def test_piles_on_several_levels_match_the_twin(device):
    maps = [torch.randn(2, 5, side, side, dtype=torch.float64) for side in (20, 10)]
    rois = torch.cat([pile(20, 0, [40, 40, 60, 60]), pile(20, 1, [10, 10, 55, 60])]).double()
    arguments = (7, 7), [1 / 4, 1 / 8], 2, True, 40, 3
    on_device = [one.to(device) for one in maps]
    actual = gradients(
        lambda *x: multiscale_roi_align(list(x), rois.to(device), *arguments), *on_device
    )
    expected = gradients(lambda *x: twin.multiscale_roi_align(x, rois, *arguments), *maps)
    assert all(grad.any() for grad in expected[1:])
    for one, other in zip(actual, expected, strict=True):
        assert_near(one, other)


@pytest.mark.sanitize
@pytest.mark.parametrize("ratio", [-1, 1, 11])
def test_the_gradient_of_an_image_matches_the_twin(device, pools, ratio):
    image = torch.randn(3, 5, 70, 230, dtype=torch.float64)
    rois = random_rois(9, image.shape).double()
    assert_pools_alike(*pools, device, image, rois, (5, 4), 1.0, ratio, rounding=1e-13)


@pytest.mark.parametrize("shape", [(1, 9, 12, 12), (1, 3, 12, 2200)])
@pytest.mark.parametrize(
    "box", [[9, 8, 2, 3], [4, 4, 4, 4], [3.5, 2, 3.50001, 7], [-1e6, 2, 1e6, 7]]
)
def test_inverted_empty_thin_and_huge_rois_reach_their_pixels(device, shape, box):
    features, rois = torch.randn(shape, dtype=torch.float64), torch.tensor([[0.0, *box]]).double()
    arguments = features, rois, (5, 3), 1.0, 3, True
    assert_pools_alike(roi_align, twin.roi_align, device, *arguments, rounding=1e-9)


@pytest.mark.parametrize("shape", [(1, 9, 8, 8), (1, 3, 8, 2200)])
def test_an_infinite_gradient_in_a_pile_stays_on_its_own_pixels(device, pools, shape):
    maps = torch.zeros(shape, device=device, requires_grad=True)
    pooled = pools[0](maps, pile(20, 0, [1, 1, 6, 6]).to(device), 7, 1.0, 2)
    spike = torch.zeros_like(pooled)
    spike[11, 1, 2, 3] = 1
    reached, grad = (
        torch.autograd.grad(pooled, maps, one, retain_graph=True)[0]
        for one in (spike, spike.masked_fill(spike > 0, math.inf))
    )
    assert reached.any()
    assert_identical(grad, reached.masked_fill(reached > 0, math.inf))


def test_the_order_in_which_crowded_patches_are_found_changes_nothing(emulator):
    features = torch.randn(2, 4, 30, 30)
    rois = torch.cat([pile(40, image, [13, 13, 19, 19]) for image in range(2)])
    expected = gradients(lambda x: roi_align(x, rois, 7), features)
    emulator.seed(3)
    assert_identical(gradients(lambda x: roi_align(x, rois, 7), features), expected)
