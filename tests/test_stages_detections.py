import math

import pytest
import torch

from benchmarks.cases.stages import assert_same_selection, head_outputs, torchvision_detections
from rcnn_ops import _unfused_stages, padded_nms, select_detections

from .helpers import FLOATS, INTEGERS, assert_identical, assert_near, awkward_layouts, isa, threads

WEIGHTS = (10.0, 9.0, 5.0, 4.0)


def inputs(images, rows, classes):
    logits, *rest = head_outputs(images, rows, classes, objects=0.7)
    return [logits.softmax(2), *rest]


def check(device, tensors, score=0.05, iou=0.5, cap=40, counts=None, size=1e-2):
    """Compares with the unfused stage, bit for bit."""
    moved = [tensor.to(device) for tensor in tensors]
    real = None if counts is None else counts.to(device)
    result = select_detections(*moved, score, iou, cap, real, WEIGHTS, size)
    expected = _unfused_stages.detections(*tensors, score, iou, cap, counts, size, *WEIGHTS)
    assert_identical(result, expected)
    return result


@pytest.mark.parametrize("classes", [2, 91])
def test_detections_are_torchvisions(backend, device, classes):
    logits, *rest = head_outputs(2, 200 if backend == "emulated" else 1000, classes)
    moved = [tensor.to(device) for tensor in (logits.softmax(2), *rest)]
    ours = select_detections(*moved, 0.05, 0.5, 100)
    assert_same_selection(ours, torchvision_detections(logits, *rest, 0.05, 0.5, 100))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_floating_dtype_gives_the_unfused_result(device, dtype):
    tensors = inputs(2, 30, 7)
    for changed in [0], [0, 1], [2, 3]:
        mixed = [t.to(dtype) if i in changed else t for i, t in enumerate(tensors)]
        assert check(device, mixed)[3].min() > 20


def test_integer_proposals_work(device):
    scores, deltas, proposals, sizes = inputs(1, 30, 3)
    check(device, (scores, deltas, proposals.short(), sizes), iou=1.0)


@pytest.mark.parametrize(
    ("rows", "classes"), [(9, 1), (600, 2), (345, 3), (17, 63), (16, 64), (17, 65), (2, 1203)]
)
def test_every_class_but_the_background_can_be_selected(device, rows, classes):
    scores, *rest = inputs(1, rows, classes)
    count = rows * (classes - 1)
    result = check(device, (scores, *rest), 0.0, 1.0, count + 1, size=0.0)
    assert result[3].item() == count


def test_any_layout_gives_the_same_bits(device):
    tensors = [t.to(device) for t in (*inputs(2, 150, 8), torch.tensor([150, 90]))]
    expected = select_detections(*tensors[:4], 0.2, 0.5, 30, tensors[4])
    for *layouts, counts in zip(*map(awkward_layouts, tensors), strict=True):
        assert_identical(select_detections(*layouts, 0.2, 0.5, 30, counts), expected)


def test_the_lower_proposal_then_the_lower_class_wins_a_tie(device):
    scores, *rest = inputs(1, 50, 4)
    labels = check(device, (torch.ones_like(scores), *rest), iou=1.0, cap=7)[2]
    assert labels.tolist() == [[1, 2, 3, 1, 2, 3, 1]]


def test_a_score_at_the_threshold_takes_no_part(device):
    scores, *rest = inputs(1, 5, 4)
    assert check(device, (torch.full_like(scores, 0.05), *rest), 0.05)[3].item() == 0


def test_counts_of_any_dtype_hide_the_later_rows(device):
    tensors = inputs(2, 20, 30)
    for dtype in FLOATS + INTEGERS:
        kept = check(device, tensors, counts=torch.tensor([13, 0], dtype=dtype))[3]
        assert kept[0] > 0 == kept[1]


def test_counts_out_of_range_are_harmless(device):
    tensors = inputs(4, 10, 3)
    wild = torch.tensor([-1, 11, 2**63 - 1, -(2**63)]), torch.tensor([math.nan, math.inf, 9.5, -1])
    expected = check(device, tensors, counts=torch.tensor([0, 10, 10, 0]))
    for counts in wild:
        assert_identical(check(device, tensors, counts=counts), expected)


@pytest.mark.parametrize("threshold", [-math.inf, 0.1, math.inf])
def test_nan_scores_nan_boxes_and_small_boxes_are_dropped(device, threshold):
    tensors = inputs(2, 40, 5)
    for tensor in tensors[:3]:
        for value in math.nan, math.inf, -math.inf:
            tensor[torch.rand_like(tensor) < 0.03] = value
    boxes, scores, _, _ = check(device, tensors, threshold, cap=200, size=30.0)
    assert boxes.isfinite().all()
    assert not scores.isnan().any()


@pytest.mark.parametrize("shape", [(0, 5, 3, 4), (2, 0, 3, 4), (2, 5, 0, 4), (2, 5, 3, 0)])
@pytest.mark.parametrize("logits", [False, True])
def test_empty_inputs_and_a_zero_cap_give_zeros(device, shape, logits):
    images, rows, classes, cap = shape
    shapes = (images, rows, classes), (images, rows, 4 * classes), (images, rows, 4), (images, 2)
    tensors = [torch.ones(s, device=device) for s in shapes]
    result = select_detections(*tensors, 0.0, 0.5, cap, from_logits=logits)
    scores = torch.zeros(images, cap)
    zeros = torch.zeros(images, cap, 4), scores, scores.long(), torch.zeros(images).long()
    assert_identical(result, zeros)


@pytest.mark.parametrize("images", [1, 3])
def test_any_thread_count_gives_the_unfused_result(images):
    tensors, counts = inputs(images, 1000, 91), torch.tensor([1000, 0, 333])[:images]
    for count in 1, 2, 7:
        with threads(count):
            check("cpu", tensors, cap=5000, counts=counts)


def of_logits(device, tensors, threshold, counts=None):
    """Every score above the threshold, with no box suppressed."""
    moved, real = [t.to(device) for t in tensors], None if counts is None else counts.to(device)
    cap = tensors[0][0].numel()
    return select_detections(*moved, threshold, 1.0, cap, real, min_size=0.0, from_logits=True)


@pytest.fixture(scope="module", params=[(300, 2), (40, 5), (9, 16), (13, 91), (2, 1203)])
def softmaxed(request):
    """Logits and their result on the baseline ISA, found before any test's backend is in place."""
    tensors = head_outputs(2, *request.param, objects=0.5)
    with isa("baseline"):
        return tensors, of_logits("cpu", tensors, 2e-3)


def test_logits_give_the_float64_softmax_with_the_same_bits_everywhere(softmaxed, device):
    tensors, baseline = softmaxed
    assert_identical(of_logits(device, tensors, 2e-3), baseline)
    expected = of_logits(device, [tensor.double() for tensor in tensors], 2e-3)
    for image, row in enumerate(tensors[0].double().softmax(2)[..., 1:]):
        passing = row[row > 2e-3].sort(descending=True).values
        assert baseline[3][image] == expected[3][image] == len(passing) > 0
        assert_near(baseline[1][image, : len(passing)], passing, rtol=1e-6, atol=0)
        assert_near(expected[1][image, : len(passing)], passing, rtol=1e-14, atol=0)


@pytest.mark.parametrize("threshold", [-math.inf, 0.0, 0.3])
def test_nan_and_infinite_logits_do_as_in_softmax(device, threshold):
    logits, *rest = head_outputs(2, 60, 3)
    values = torch.tensor([math.nan, math.inf, -math.inf, -math.inf, 3e38, -3e38, 0.0, 0.0, 0.0])
    logits, counts = values[torch.randint(len(values), logits.shape)], torch.tensor([60, 31])
    expected = select_detections(
        logits.softmax(2), *rest, threshold, 1.0, 180, counts, min_size=0.0
    )
    assert_identical(of_logits(device, (logits, *rest), threshold, counts), expected)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_half_logits_of_any_layout_are_computed_in_float32(device, dtype):
    logits, *rest = head_outputs(2, 30, 7)
    expected = of_logits(device, (logits.to(dtype).float(), *rest), 0.05)
    for layout in awkward_layouts(logits.to(device, dtype)):
        assert_identical(of_logits(device, (layout, *rest), 0.05), expected)


@pytest.mark.emulated
@pytest.mark.parametrize("logits", [False, True])
def test_two_launches_besides_those_of_nms_with_or_without_a_softmax(emulator, logits):
    tensors = inputs(2, 50, 3)
    ours = emulator.counts(lambda: select_detections(*tensors, 0.05, 0.5, 40, from_logits=logits))
    boxes, scores = tensors[2].repeat(1, 2, 1), torch.rand(2, 100)
    nms = emulator.counts(lambda: padded_nms(boxes, scores, 0.5, 40, scores.long()))
    assert ours == (nms.launches + 2, nms.memsets, 0)


@pytest.mark.emulated
def test_launches_do_not_grow_with_the_number_of_scores(emulator):
    tensors = inputs(1, 130, 1204)
    assert emulator.counts(lambda: select_detections(*tensors, 0.02, 0.5, 300)) == (6, 0, 0)


def test_opcheck_and_no_gradient(device):
    scores, deltas, proposals, sizes = (tensor.to(device) for tensor in inputs(2, 6, 3))
    args = scores.requires_grad_(), deltas.half().requires_grad_(), proposals, sizes, 0.05, 0.5, 8
    assert not any(part.requires_grad for part in select_detections(*args))
    op = torch.ops.rcnn_ops.select_detections
    results = torch.library.opcheck(op, (*args, sizes[:, 0], 0.01, *WEIGHTS))
    assert set(results.values()) == {"SUCCESS"}


def test_script_and_fx_give_the_eager_result():
    args = *inputs(2, 6, 3), 0.05, 0.5, 8, torch.tensor([6, 2]), WEIGHTS
    for transform in torch.jit.script, torch.fx.symbolic_trace:
        assert_identical(transform(select_detections)(*args), select_detections(*args))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": torch.ones(5, 3)}, RuntimeError, r"scores .* \[B, R, K\], got \[5, 3\]"),
        ({"scores": torch.ones(1, 5, 3).long()}, RuntimeError, "scores .* got Long"),
        ({"deltas": torch.ones(1, 5, 4)}, RuntimeError, r"deltas .* got \[1, 5, 4\]"),
        ({"proposals": torch.ones(5, 4)}, RuntimeError, r"proposals .* got \[5, 4\]"),
        ({"counts": torch.ones(2)}, RuntimeError, r"counts .* \[1\], got \[2\]"),
        ({"max_output": -1}, ValueError, "max_output .* got -1"),
        ({"weights": (1, 1, 0, 1)}, ValueError, "weights .* got 0"),
        ({"weights": (1, 1)}, ValueError, "weights .* got 2 values"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = dict(zip(("scores", "deltas", "proposals", "image_sizes"), inputs(1, 5, 3), strict=True))
    good.update(score_threshold=0.05, iou_threshold=0.5, max_output=4)
    with pytest.raises(error, match=message):
        select_detections(**good | change)
