import copy
import math
import pickle

import pytest
import torch
import torchvision

from benchmarks.workloads import sparse_boxes
from rcnn_ops import MultiScaleRoIAlign, multiscale_roi_align
from tests.helpers import assert_identical, assert_near, gradients
from tests.reference import roi as twin

NAMES = ["p2", "p3", "p4", "p5"]
IMAGE = (96, 160)
CANONICAL = {"canonical_scale": 40, "canonical_level": 4}


def pyramid(strides=(4, 8, 16, 32), channels=4):
    return [torch.randn(2, channels, IMAGE[0] // s, IMAGE[1] // s) for s in strides]


def box_lists(device="cpu"):
    return list(sparse_boxes(23, image=IMAGE, sides=(8, 150)).to(device).chunk(2))


def through(module, boxes, maps):
    def pool(*maps):
        named = {"unused": maps[0], **dict(zip(NAMES, maps, strict=True))}
        return module(named, boxes, [(90, 160), (96, 131)])

    return gradients(pool, *maps)


def chosen_strides(strides, boxes, device):
    """The stride of the level that each `(width, height)` is pooled from."""
    maps = [
        torch.full((1, 1, 1, 1), float(s), device=device).expand(1, 1, 999, 999) for s in strides
    ]
    boxes = [torch.tensor([[500, 500, 500 + w, 500 + h] for w, h in boxes], device=device)]
    return (
        multiscale_roi_align(maps, boxes, 1, [1 / s for s in strides], 1).flatten().round().tolist()
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("last", [(), (1, 2), (0, 1, 2, 3)])
def test_outputs_and_gradients_match_torchvision(device, last):
    maps = [
        one.contiguous(memory_format=torch.channels_last) if i in last else one
        for i, one in enumerate(pyramid())
    ]
    theirs = torchvision.ops.MultiScaleRoIAlign(NAMES, 7, 2, **CANONICAL)
    expected = through(theirs, box_lists(), maps)
    assert all(grad.any() for grad in expected)
    ours = MultiScaleRoIAlign(NAMES, 7, 2, **CANONICAL)
    actual = through(ours, box_lists(device), [one.to(device) for one in maps])
    torch.testing.assert_close(actual, expected, check_device=False)
    assert [grad.stride() for grad in actual[1:]] == [one.stride() for one in maps]


@pytest.mark.parametrize("channels", [1, 6])
def test_few_samples_give_torchvision_s_gradients_on_every_level(device, channels):
    maps = pyramid(channels=channels)
    maps[1] = maps[1].contiguous(memory_format=torch.channels_last)
    theirs = torchvision.ops.MultiScaleRoIAlign(NAMES, 2, 1, **CANONICAL)
    ours = MultiScaleRoIAlign(NAMES, 2, 1, **CANONICAL)
    actual = through(ours, box_lists(device), [one.to(device) for one in maps])
    torch.testing.assert_close(actual, through(theirs, box_lists(), maps), check_device=False)


@pytest.mark.parametrize("strides", [(4, 8, 16), (32, 4, 8), (3, 7, 20), (8, 8, 16)])
def test_scales_in_any_order_and_spacing_match_the_twin(device, strides):
    maps, scales = [one.double() for one in pyramid(strides)], [1 / s for s in strides]
    rois = torch.cat([torch.randint(2, (23, 1)), torch.cat(box_lists())], 1).double()
    args = (2, 3), scales, -1, True, 40, 4
    pooled = multiscale_roi_align([one.to(device) for one in maps], rois.to(device), *args)
    assert_near(pooled, twin.multiscale_roi_align(maps, rois, *args), rtol=0, atol=1e-13)


def test_a_level_starts_at_its_canonical_size(device):
    sides = [0, 111.99, 112, 223.99, 224, 447.99, 448, 5000]
    chosen = chosen_strides((4, 8, 16, 32), [(side, side) for side in sides], device)
    assert chosen == [4, 4, 8, 8, 16, 16, 32, 32]


def test_a_missing_level_goes_to_the_nearest_and_a_tie_or_negative_area_to_the_finer(device):
    assert chosen_strides((4, 16), [(300.0, 300), (150, 150), (-300, 300)], device) == [16, 4, 4]


def test_scales_are_inferred_at_each_call_from_the_longer_side():
    module, boxes = MultiScaleRoIAlign(["a"], 2, 2), [torch.tensor([[5.0, 1, 200, 9]])]
    for stride in 4, 32:
        features = torch.randn(1, 2, math.ceil(10 / stride), 256 // stride)
        expected = torchvision.ops.roi_align(features, boxes, 2, 1 / stride, 2)
        assert_near(module({"a": features}, boxes, [(10, 250)]), expected)


def test_levels_of_other_dtypes_follow_the_first(device):
    maps = [one.to(device).bfloat16() for one in pyramid((4, 16))]

    def pool(*maps):
        return multiscale_roi_align(list(maps), box_lists(device), 2, [1 / 4, 1 / 16], **CANONICAL)

    pooled, fine, coarse = gradients(pool, *maps)
    assert_identical(gradients(pool, maps[0], maps[1].float()), (pooled, fine, coarse.float()))


def test_gradcheck_to_the_second_order_with_a_frozen_level(device):
    maps = [one.double().to(device) for one in pyramid((8, 16, 32), channels=1)]
    boxes = box_lists(device)

    def pool(fine, coarse):
        scales = [1 / 8, 1 / 16, 1 / 32]
        return multiscale_roi_align([fine, maps[1], coarse], boxes, 2, scales, **CANONICAL)

    leaves = maps[0].requires_grad_(), maps[2].requires_grad_()
    assert torch.autograd.gradcheck(pool, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(pool, leaves, fast_mode=True)


def test_all_levels_share_their_launches(emulator):
    module = MultiScaleRoIAlign(NAMES, 2, 2, **CANONICAL)
    assert emulator.counts(lambda: through(module, box_lists(), pyramid())) == (5, 0, 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_module_prints_scripts_traces_pickles_and_copies(monkeypatch):
    module = MultiScaleRoIAlign(NAMES, 3, 2, **CANONICAL)
    theirs = torchvision.ops.MultiScaleRoIAlign(NAMES, 3, 2, **CANONICAL)
    assert repr(module) == repr(theirs)
    assert vars(module) == vars(theirs)
    monkeypatch.setattr(type(theirs), "forward", MultiScaleRoIAlign.forward)
    maps = pyramid()
    expected = through(module, box_lists(), maps)
    for form in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        torch.jit.script(module),
        torch.fx.symbolic_trace(module),
        theirs,
        torch.jit.script(theirs),
    ):
        assert_identical(through(form, box_lists(), maps), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": []}, ValueError, "features .* got none"),
        ({"features": pyramid((32,) * 17)}, ValueError, "features must hold 1 to 16 maps, got 17"),
        (
            {"features": pyramid((8,)) + pyramid((16,), 3)},
            RuntimeError,
            r"got \[2, 4, 12, 20\] and",
        ),
        ({"scales": [0.5]}, ValueError, "scales .* each of the 2 maps, got 1"),
        ({"scales": [0.5, 0.0]}, ValueError, "scales must be positive, got 0"),
        ({"canonical_scale": 0}, ValueError, "canonical_scale must be positive"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"features": pyramid((8, 16)), "boxes": box_lists(), "scales": [1 / 8, 1 / 16]}
    with pytest.raises(error, match=message):
        multiscale_roi_align(output_size=2, **{**good, **change})


def test_the_module_names_what_is_missing():
    module, maps = MultiScaleRoIAlign(["a"], 2, 2), pyramid((8,))
    with pytest.raises(ValueError, match=r"featmap_names \['a'\], got \['b'\]"):
        module({"b": maps[0]}, box_lists(), [IMAGE])
    with pytest.raises(ValueError, match=r"image_shapes .* got none"):
        module({"a": maps[0]}, box_lists(), [])
    with pytest.raises(ValueError, match="positive sizes, got 12 and 0"):
        module({"a": maps[0]}, box_lists(), [(0, 0)])
