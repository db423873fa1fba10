import functools
import io
import math

import pytest
import torch

from rcnn_ops import batched_nms_rotated, box_iou, nms_rotated

from .catalogue import AsModule
from .helpers import FLOATS, INTEGERS, assert_identical, awkward_layouts, threads
from .reference import rotated as twin
from .rotated_inputs import LAYOUTS, clustered

THRESHOLDS = 0, 3e-5, 0.1, 0.25, 0.5, 0.9, 1


def run(device, boxes, scores, iou_threshold, idxs=None, max_output=None):
    boxes, scores = boxes.to(device), scores.to(device)
    if idxs is None:
        return nms_rotated(boxes, scores, iou_threshold, max_output).cpu()
    return batched_nms_rotated(boxes, scores, idxs.to(device), iou_threshold, max_output).cpu()


def by_box_iou(boxes, scores, iou_threshold, idxs=None):
    return twin.greedy(box_iou(boxes, boxes, "cxcywhr"), scores, iou_threshold, idxs)


@functools.cache
def problem(layout, count):
    """Boxes, scores, and the right answer at each threshold."""
    torch.manual_seed(count)
    boxes, scores = LAYOUTS[layout](count), torch.rand(count)
    ious = box_iou(boxes, boxes, "cxcywhr")
    return boxes, scores, {t: twin.greedy(ious, scores, t) for t in THRESHOLDS}


def behind_bystanders(boxes, scores, expected):
    """The same problem after many better boxes that touch nothing, which the CPU has to index."""
    index = torch.arange(count := 9000)
    bystanders = torch.stack([index % 97, index // 97, *[0 * index + 0.5] * 2, index], 1)
    bystanders = bystanders.to(boxes) + torch.tensor([-1e5, 3e4, 0, 0, 0])
    args = torch.cat([bystanders, boxes]), torch.cat([torch.full([count], 2.0), scores])
    return args, torch.cat([index, count + expected])


@pytest.mark.parametrize("count", [0, 1, 9, 120])
def test_matches_nms_on_clipped_polygons(device, count):
    boxes, scores, idxs = clustered(count), torch.rand(count), torch.randint(3, (count,))
    ious = twin.box_iou(boxes, boxes)
    assert_identical(run(device, boxes, scores, 0.4), twin.greedy(ious, scores, 0.4))
    assert_identical(run(device, boxes, scores, 0.4, idxs), twin.greedy(ious, scores, 0.4, idxs))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kept_boxes_are_those_that_box_iou_leaves(backend, device, layout):
    boxes, scores, answers = problem(layout, 150 if backend == "emulated" else 1100)
    for threshold in (0, 0.5) if backend == "emulated" else THRESHOLDS:
        assert_identical(run(device, boxes, scores, threshold), answers[threshold])


# In the other layouts, some boxes would cover the bystanders.
@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"malformed", "overflowing areas"}))
def test_the_index_is_exact_too(backend, layout):
    if backend != "cpu":
        pytest.skip("only the CPU has an index")
    boxes, scores, answers = problem(layout, 1100)
    for threshold, count in (0, 1), (0.25, 2), (0.9, 3):
        args, expected = behind_bystanders(boxes, scores, answers[threshold])
        with threads(count):
            assert_identical(run("cpu", *args, threshold), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_the_threshold_is_strict_and_compared_with_the_rounded_iou(device, dtype):
    for angle in range(5, 90, 12):
        boxes = torch.tensor([[0, 0, 10, 4, 0], [1, 0, 9, 5, angle]], dtype=dtype)
        iou = box_iou(boxes, boxes, "cxcywhr")[0, 1]
        for threshold, kept in (iou, [0, 1]), (iou.nextafter(0 * iou), [0]):
            assert run(device, boxes, torch.ones(2), threshold.item()).tolist() == kept


@pytest.mark.sanitize
def test_any_dtype_strides_and_cap_work(device):
    boxes, scores = clustered(60).abs().clamp(max=127), torch.rand(60)
    for dtype in FLOATS + INTEGERS:
        args = boxes.to(dtype), scores, 0.4
        assert_identical(run(device, *args), by_box_iou(*args))
    expected = by_box_iou(boxes, scores, 0.4)
    for cap, layout in zip((1, 7, 99), awkward_layouts(boxes.to(device)), strict=True):
        assert_identical(run(device, layout, scores, 0.4, max_output=cap), expected[:cap])


def test_bad_input_is_named(device):
    with pytest.raises(RuntimeError, match=r"boxes .* \[N, 5\], got \[3, 4\]"):
        run(device, torch.rand(3, 4), torch.rand(3), 0.5)
    with pytest.raises(ValueError, match=r"iou_threshold .* got nan"):
        run(device, torch.rand(3, 5), torch.rand(3), math.nan)


@pytest.mark.emulated
def test_takes_two_launches_to_rank_one_to_decide_and_one_sync(request):
    boxes, scores = clustered(4200), torch.rand(4200)
    expected = run("cpu", boxes, scores, 0.5)
    counts = request.getfixturevalue("emulator").counts
    assert counts(lambda: assert_identical(run("cpu", boxes, scores, 0.5), expected)) == (3, 0, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "function", [lambda b: box_iou(b, b, "xywhr"), lambda b: nms_rotated(b, b[:, 0], 0.5)]
)
def test_onnx_export_says_why_it_cannot(function):
    pytest.importorskip("onnx")
    with pytest.raises(NotImplementedError, match="ONNX has no operator"):
        torch.onnx.export(AsModule(function), (clustered(5),), io.BytesIO(), dynamo=False)
