import math

import pytest
import torch
import torchvision

from benchmarks.workloads import real_detections
from rcnn_ops import roi_align
from tests.helpers import assert_identical, assert_near, gradients
from tests.reference import roi as twin
from tests.roi_helpers import CASES, LAYOUTS, assert_pools_alike, ramp, random_rois


@pytest.mark.parametrize(("shape", "count", "size"), CASES)
@pytest.mark.parametrize(
    ("layout", "ratio", "aligned"), [(LAYOUTS[0], 2, False), (LAYOUTS[1], -1, True)]
)
def test_outputs_and_gradients_match_torchvision(
    device, shape, count, size, layout, ratio, aligned
):
    features = torch.randn(shape).contiguous(memory_format=layout)
    args = random_rois(count, shape), size, 1.0, ratio, aligned
    assert_pools_alike(roi_align, torchvision.ops.roi_align, device, features, *args)


@pytest.mark.parametrize("seed", range(12))
def test_random_calls_match_the_twin(device, seed):
    torch.manual_seed(seed)
    shape = [int(torch.randint(1, most, ())) for most in (4, 40, 30, 30)]
    features = torch.randn(shape, dtype=torch.float64).contiguous(memory_format=LAYOUTS[seed % 2])
    rois = random_rois(6, shape).double() * torch.tensor([1, 4, 4, 4, 4])
    rois[1], rois[2] = rois[1, [0, 3, 2, 1, 4]], rois[2, [0, 3, 4, 1, 2]]  # inverted
    args = torch.randint(1, 10, (2,)).tolist(), 0.25, [0, 1, 2, 11][seed % 4], seed % 3 == 0
    assert_pools_alike(roi_align, twin.roi_align, device, features, rois, *args, rounding=1e-13)


@pytest.mark.sanitize
@pytest.mark.parametrize("channels", [1, 2, 3, 5, 8, 19])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_boxes_with_few_bins_match_torchvision(device, channels, layout):
    features = torch.randn(2, channels, 30, 40).contiguous(memory_format=layout)
    rois = random_rois(37, features.shape)
    rois[:, 3:] = rois[:, 1:3].lerp(rois[:, 3:], 0.1)
    rois[0] = torch.tensor([1, 37, 28, 40, 30])  # the tensor's last pixels
    for size, ratio in (1, 2), ((1, 4), -1), ((2, 19), 1):
        args = rois, size, 1.0, ratio
        assert_pools_alike(roi_align, torchvision.ops.roi_align, device, features, *args)


@pytest.mark.parametrize("channels", [1, 3, 9])
@pytest.mark.parametrize(("ratio", "size"), [(-1, (3, 9)), (-1, (16, 16)), (3, (5, 4))])
def test_bins_of_any_number_of_taps_match_the_twin(device, channels, ratio, size):
    features = torch.randn(1, channels, 40, 45, dtype=torch.float64)
    rois = random_rois(6, features.shape).double()
    rois[0] = torch.tensor([0, -30, -30, 70, 75])  # the outer bins have no taps
    rois[1] = torch.tensor([0, 3, 3, 3.5, 3.5])
    args = rois, size, 1.0, ratio, True
    assert_pools_alike(roi_align, twin.roi_align, device, features, *args, rounding=1e-13)


@pytest.mark.parametrize("sides", [(3, 640), (640, 3), (520, 530)])
@pytest.mark.parametrize(("channels", "layout"), [(1, LAYOUTS[0]), *((8, one) for one in LAYOUTS)])
def test_large_bins_of_whole_pixels_give_their_means(device, sides, channels, layout):
    size = [min(side, 16 if side == 640 else 10) for side in sides]
    features = torch.randn(1, channels, *sides).contiguous(memory_format=layout)
    rois = torch.tensor([[0.0, 0, 0, sides[1], sides[0]]], device=device)
    pooled = roi_align(features.to(device), rois, size, aligned=True)
    assert_near(pooled, torch.nn.functional.adaptive_avg_pool2d(features, size), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("channels", "layout"), [(1, LAYOUTS[0]), (4, LAYOUTS[1])])
def test_the_mean_of_many_ones_does_not_drift(device, channels, layout):
    ones = torch.ones(1, channels, 200, 200, device=device).contiguous(memory_format=layout)
    pooled = roi_align(ones, [ones.new_tensor([[0, 0, 200, 200]])], 1, aligned=True)
    assert_near(pooled, torch.ones(1, channels, 1, 1), rtol=2e-5, atol=0)


@pytest.mark.parametrize("strides", [(0, (1 << 32) + 8, 6, 1), (0, 1, (1 << 30) + 2, 2)])
def test_offsets_past_2_to_the_32_within_an_image_are_right(device, strides):
    small = torch.randn(1, 2, 5, 6).to(device, torch.float16)
    # On a CPU only the pages that are written become resident.
    if small.is_cuda and torch.cuda.mem_get_info()[0] < 9 << 30:
        pytest.skip("needs 9 GiB of free GPU memory")
    large = small.new_empty((1 << 32) + 64).as_strided(small.shape, strides).copy_(small)
    rois = torch.tensor([[0.0, 0.5, 0.5, 6, 5]], device=device)
    assert_identical(roi_align(large, rois, 3), roi_align(small, rois, 3))


def test_one_long_box_among_small_ones_gets_all_its_samples(device):
    features = torch.randn(1, 1, 3, 600)
    rois = torch.tensor([[0, 1.0, 0, 2, 1]]).repeat(40, 1)
    rois[37, 3] = 590
    assert_pools_alike(roi_align, twin.roi_align, device, features.double(), rois.double(), (1, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_crops_too_large_for_the_caches_equal_their_pieces(dtype):
    image = torch.randn(1, 3, 40, 50).to(dtype)
    rois = random_rois(60, image.shape)
    pieces = [roi_align(image, some, 227, 1.0, 1) for some in rois.chunk(4)]
    assert torch.equal(roi_align(image, rois, 227, 1.0, 1), torch.cat(pieces))


@pytest.mark.parametrize("width", [256, 257])
def test_long_rows_of_samples_match_torchvision(device, width):
    features = torch.randn(1, 1, 4, 50)
    args = random_rois(3, features.shape), (1, width), 1.0, 2
    assert_pools_alike(roi_align, torchvision.ops.roi_align, device, features, *args)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("channels", "height", "width"), [(3, 6, 18), (3, 3, 2), (17, 3, 2)])
def test_one_sample_for_each_pixel_crops_an_image_exactly(
    device, dtype, layout, channels, height, width
):
    image = torch.randn(1, channels, 9, 20).to(device, dtype, memory_format=layout)
    image[0, :, 3, 18] = math.inf
    rois = torch.tensor([[0.0, 20 - width, 1, 20, 1 + height]], device=device)
    crop = roi_align(image, rois, (height, width), 1.0, 1, True)
    assert_identical(crop, image[:, :, 1 : 1 + height, -width:])


def test_real_detections_match_torchvision(device, data):
    photo = real_detections("coco")[0]
    rois = torch.nn.functional.pad(photo["boxes"][::8], (1, 0))
    features = torch.randn(1, 8, *(photo["image_hw"] // 16).tolist())
    assert_pools_alike(roi_align, torchvision.ops.roi_align, device, features, rois, 7, 1 / 16, 2)


def test_samples_up_to_a_pixel_outside_count_and_others_add_zero(device):
    centres = torch.tensor([-1.01, -1, -0.5, 5.5, 6, 6.01])
    rois = torch.tensor([[0, x - 0.5, -0.5, x + 0.5, 0.5] for x in centres], device=device)
    pooled = roi_align(ramp(device), rois, 1, sampling_ratio=1)
    assert pooled.flatten().tolist() == [0, 1, 1, 6, 6, 0]


@pytest.mark.parametrize("ratio", [-1, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_a_roi_whose_size_overflows_gives_zeros(device, ratio, aligned):
    rois = torch.tensor([[0, -3e38, 1, 3e38, 4]], device=device)
    pooled, grad = gradients(lambda x: roi_align(x, rois, 2, 1.0, ratio, aligned), ramp(device))
    assert not pooled.any()
    assert not grad.any()


@pytest.mark.parametrize("side", [65536, 1e12, 1e30])
def test_a_huge_roi_visits_only_the_samples_on_the_map(device, side):
    rois = torch.tensor([[0, 0, 0, side, side]], device=device)
    pooled, grad = gradients(lambda x: roi_align(x, rois, 2), ramp(device))
    expected = torch.zeros(1, 1, 2, 2)
    # At a spacing of one pixel, the samples on the map are those of a 6 x 6 RoI.
    whole = twin.roi_align(ramp("cpu"), torch.tensor([[0, 0, 0, 6, 6]]), (1, 1))
    expected[0, 0, 0, 0] = whole.item() * 36 / (side / 2) ** 2
    assert_near(pooled, expected, rtol=1e-6, atol=1e-20)
    assert grad.isfinite().all()


def test_an_inverted_aligned_roi_has_no_adaptive_samples(device):
    rois = torch.tensor([[0.0, 5, 1, 1, 5]], device=device)
    assert not roi_align(ramp(device), rois, 2, aligned=True).any()


def test_infinities_reach_only_the_bins_and_pixels_that_touch_them(device):
    features = ramp(device).requires_grad_()
    features.data[0, 0, 0, 0] = math.inf
    rois = torch.tensor([[0.0, 20, 20, 30, 30], [0, 0, 0, 5, 5]], device=device)
    pooled = roi_align(features, rois, 2, sampling_ratio=2)
    assert not pooled[0].any()
    assert pooled[1].isfinite().flatten().tolist() == [False, True, True, True]
    (grad,) = torch.autograd.grad(pooled, features, pooled.detach())
    assert grad[0, 0, :3, :3].isposinf().all()
    assert grad.isfinite().sum() == 36 - 9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(device, dtype):
    ones = torch.ones(1, 1, 64, 64, dtype=dtype, device=device)
    assert roi_align(ones, [ones.new_tensor([[0, 0, 64, 64]])], 1).item() == 1
    features = ones[:, :, :2, :2].clone().requires_grad_()
    rois = torch.tensor([[0, -0.5, -0.5, 0.5, 0.5]], device=device).expand(2304, 5)
    roi_align(features, rois, 1, sampling_ratio=1).sum().backward()
    assert_identical(features.grad, ones.new_tensor([[[[2304, 0], [0, 0]]]]))


def test_gradcheck_to_the_second_order(device):
    features = torch.randn(2, 2, 4, 3, dtype=torch.float64, device=device, requires_grad=True)
    args = features, random_rois(3, features.shape).to(device), (2, 3)
    assert torch.autograd.gradcheck(roi_align, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(roi_align, args, fast_mode=True)


def test_opcheck(device):
    maps = [torch.randn(2, 4, side, side + 1, device=device) for side in (8, 4)]
    maps = [maps[0].contiguous(memory_format=torch.channels_last), maps[1]]
    maps = [one.requires_grad_() for one in maps]
    rois = random_rois(5, maps[0].shape).to(device)
    rest = rois, [], [1.0, 0.5], 2, False, 4.0, 1.0
    torch.library.opcheck(torch.ops.rcnn_ops.roi_align, (maps, 2, 3, *rest))
    grad = torch.randn(5, 4, 2, 3, device=device, requires_grad=True)
    shapes, last = [*maps[0].shape, *maps[1].shape], [1, 0]
    torch.library.opcheck(torch.ops.rcnn_ops.roi_align_backward, (grad, shapes, last, *rest))


def test_a_sampling_ratio_past_the_limit_is_refused():
    rois = torch.tensor([[0.0, 0, 0, 5, 5]])
    assert_near(
        roi_align(ramp("cpu"), rois, 1, 1.0, 4096),
        torch.full((1, 1, 1, 1), 18.5),
        rtol=1e-4,
        atol=0,
    )
    with pytest.raises(ValueError, match="sampling_ratio must be at most 4096, got 4097"):
        roi_align(ramp("cpu"), rois, 1, sampling_ratio=4097)
