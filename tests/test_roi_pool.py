import math

import pytest
import torch
import torchvision

from benchmarks.workloads import real_detections
from rcnn_ops import RoIPool, roi_pool
from tests.helpers import FLOATS, assert_identical, gradients
from tests.reference import roi as twin
from tests.roi_helpers import CASES, LAYOUTS, assert_pools_alike, ramp, random_rois


@pytest.mark.parametrize(("shape", "count", "size"), CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients_match_torchvision_even_on_ties(device, shape, count, size, layout):
    features = (torch.randn(shape) * 2).round().contiguous(memory_format=layout)
    rois = random_rois(count, shape)
    assert_pools_alike(roi_pool, torchvision.ops.roi_pool, device, features, rois, size)
    without_argmax = roi_pool(features.to(device), rois.to(device), size)
    assert_identical(without_argmax, torchvision.ops.roi_pool(features, rois, size))


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_with_nan_and_infinities_match_the_twin(device, seed):
    torch.manual_seed(seed)
    shape = [int(torch.randint(1, most, ())) for most in (4, 40, 20, 20)]
    odd = torch.tensor([math.nan, math.inf, *[-math.inf] * 20, *range(-4, 4)], dtype=torch.float64)
    features = odd[torch.randint(len(odd), shape)].contiguous(memory_format=LAYOUTS[seed % 2])
    rois = (random_rois(6, shape).double() * torch.tensor([1, 4, 4, 4, 4])).round()  # halves too
    rois[1] = rois[1, [0, 3, 4, 1, 2]]  # inverted
    args = torch.randint(1, 6, (2,)).tolist(), 0.25
    expected = gradients(lambda x: twin.roi_pool(x, rois, *args), features)
    features, rois = features.to(device), rois.to(device)
    assert_identical(gradients(lambda x: roi_pool(x, rois, *args), features), expected)
    assert_identical(roi_pool(features, rois, *args), expected[0])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("channels", "layout"), [(37, LAYOUTS[0]), (11, LAYOUTS[1])])
def test_wide_bins_that_overlap_a_lot_share_maxima_unharmed(device, dtype, channels, layout):
    features = torch.randn(1, channels, 3, 90).to(dtype, memory_format=layout)
    features[0, 0, 1, 40], features[0, -1, :, 50:] = math.nan, -math.inf
    rois = random_rois(400, features.shape).round()
    rois[::2, 1:] = rois[::2, 1:] / 8 + torch.tensor([5, 0, 75, 2])
    expected = twin.roi_pool(features, rois, (1, 2)).to(dtype)
    assert_identical(roi_pool(features.to(device), rois.to(device), (1, 2)), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("channels", [1, 3, 13, 21, 150])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_on_a_tensor_s_last_pixels_match_torchvision(device, channels, layout):
    features = torch.randn(2, channels, 9, 21).contiguous(memory_format=layout)
    rois = torch.tensor([[1.0, 18, 7, 20, 8], [0, 18, 7, 20, 8], [1, 0, 5, 25, 9]])
    for size in 1, (1, 2), (3, 1), (2, 3):
        assert_pools_alike(roi_pool, torchvision.ops.roi_pool, device, features, rois, size)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("channels", "layout"), [(1, LAYOUTS[0]), (2, LAYOUTS[0]), (3, LAYOUTS[1])]
)
def test_few_channels_break_ties_as_many_do(device, dtype, channels, layout):
    odd = torch.tensor([math.nan, math.inf, *[-math.inf] * 150, *[-1, -2, 0, -0.0] * 5])
    many = odd[torch.randint(len(odd), (2, 32, 30, 37))].to(device, dtype)
    rois = random_rois(40, many.shape).to(device)
    rois[1, 1] = math.nan
    args = 3, 2, True, rois, [], 1.0
    few = many[:, :channels].contiguous(memory_format=layout)
    pooled, argmax = torch.ops.rcnn_ops.roi_pool(few, *args)
    expected = [one[:, :channels] for one in torch.ops.rcnn_ops.roi_pool(many, *args)]
    assert_identical([pooled, argmax], expected)
    assert_identical(pooled.nan_to_num().signbit(), expected[0].nan_to_num().signbit())
    assert_identical(roi_pool(few, rois, (3, 2)), pooled)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("channels", "count", "size"), [(1, 4, (1, 1)), (24, 4, (1, 2)), (24, 70, (5, 6))]
)
def test_the_first_maximum_or_else_the_last_nan_is_the_argmax(
    device, dtype, layout, channels, count, size
):
    """On CUDA, several threads share a bin if there are few, and many RoIs read a copied map."""
    odd = torch.tensor([math.nan, *[-math.inf] * 600, *[-1, 0, -0.0] * 9])
    features = odd[torch.randint(len(odd), (2, channels, 23, 41))].to(dtype, memory_format=layout)
    rois = random_rois(count, features.shape).round()
    rois[1, 1:] = -5  # off the map
    expected = gradients(lambda x: twin.roi_pool(x, rois, size), features.double())
    features, rois = features.to(device), rois.to(device)
    actual = gradients(lambda x: roi_pool(x, rois, size), features)
    assert_identical(actual[0], expected[0].to(dtype))
    assert_identical(actual[1] != 0, expected[1] != 0)
    assert_identical(roi_pool(features, rois, size), actual[0])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 2, 100, 90), (1, 270, 2, 4096)])
def test_gradients_of_bins_that_share_a_pixel_all_add_up(device, dtype, layout, shape):
    """The gradient is in whole numbers, so that its sums are exact in any order."""
    features = torch.randn(shape, dtype=dtype).contiguous(memory_format=layout)
    rois = random_rois(300 if shape[1] == 2 else 3, shape).to(dtype)
    rois[1::2, 1:3] = torch.tensor([40, 0.6 * shape[2]])
    rois[1::2, 3:] = rois[1::2, 1:3] + torch.randint(4, (len(rois) // 2, 2))
    grad = torch.randint(-9, 10, (len(rois), shape[1], 7, 7), dtype=dtype)

    def gradient(pool, device):
        leaf = features.detach().to(device).requires_grad_()
        return torch.autograd.grad(pool(leaf, rois.to(device), 7), leaf, grad.to(device))

    assert_identical(gradient(roi_pool, device), gradient(torchvision.ops.roi_pool, "cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_corners_round_half_away_from_zero(device, dtype):
    halves = torch.tensor([-1.5, -0.5, 0.5, 1.5, 2.5], dtype=dtype)
    lefts = torch.cat([halves, halves.nextafter(halves * 0)])
    rois = torch.tensor([0, 0, 0, 5, 0], dtype=dtype).repeat(len(lefts), 1)
    rois[:, 1] = lefts
    pooled = roi_pool(ramp(device).to(dtype), rois.to(device), (1, 8))
    assert_identical(pooled, torchvision.ops.roi_pool(ramp("cpu").to(dtype), rois, (1, 8)))


def test_real_detections_match_torchvision(device, data):
    photo = real_detections("coco")[0]
    rois = torch.nn.functional.pad(photo["boxes"][::8], (1, 0))
    features = torch.randn(1, 8, *(photo["image_hw"] // 16).tolist())
    assert_pools_alike(roi_pool, torchvision.ops.roi_pool, device, features, rois, 7, 1 / 16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_nan_and_minus_infinity_come_through(device, dtype):
    features = ramp(device).to(dtype)
    features[0, 0, 1, 1], features[0, 0, 3:, 3:] = math.nan, -math.inf
    pooled = roi_pool(features, [features.new_tensor([[0, 0, 5, 5]])], 2)
    assert_identical(pooled, torch.nn.functional.max_pool2d(features, 3))


def test_huge_rois_scan_only_the_map(device):
    rois = torch.tensor([[0, -3e38, 1, 3e38, 3], [0, 0, 0, 65536, 65536]], device=device)
    pooled = roi_pool(ramp(device), rois, 3, 1.0).flatten(1)
    assert pooled.tolist() == [[0, 12, 0, 0, 18, 0, 0, 24, 0], [36, 0, 0, 0, 0, 0, 0, 0, 0]]


def test_gradcheck_passes_and_a_second_derivative_raises(device):
    features = torch.randn(2, 2, 4, 3, dtype=torch.float64, device=device, requires_grad=True)
    args = features, random_rois(3, features.shape).to(device), (2, 3)
    assert torch.autograd.gradcheck(roi_pool, args, fast_mode=True)
    (grad,) = torch.autograd.grad(roi_pool(*args).square().sum(), features, create_graph=True)
    with pytest.raises(NotImplementedError, match="roi_pool_backward has no derivative"):
        grad.sum().backward()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_graphs_recorded_without_gradients_still_give_them():
    features, rois, pool = ramp("cpu"), torch.tensor([[0.0, 1, 1, 4, 4]]), RoIPool(2, 1.0)
    expected = gradients(lambda x: pool(x, rois), features)
    with torch.no_grad():
        traced = torch.jit.trace(pool, (features, rois))
        exported = torch.export.export(pool, (features, rois)).module()
    assert_identical(gradients(lambda x: traced(x, rois), features), expected)
    assert_identical(gradients(lambda x: exported(x, rois), features), expected)


def test_opcheck(device):
    features = torch.randn(2, 4, 8, 9, device=device).contiguous(memory_format=torch.channels_last)
    rest = random_rois(5, features.shape).to(device), [], 1.0
    torch.library.opcheck(
        torch.ops.rcnn_ops.roi_pool, (features, 2, 3, False, *rest), test_utils="test_faketensor"
    )
    torch.library.opcheck(
        torch.ops.rcnn_ops.roi_pool, (features.requires_grad_(), 2, 3, True, *rest)
    )
