import functools
import math

import pytest
import torch

from benchmarks import workloads
from rcnn_ops import box_iou, soft_nms

from .catalogue import AsModule
from .helpers import FLOATS, INTEGERS, assert_identical, assert_near, awkward_layouts, isa, threads
from .nms_inputs import LAYOUTS, disjoint, lattice
from .reference import soft_nms as twin

METHODS = ["gaussian", "linear"]
HALF_OVERLAP = torch.tensor([[0.0, 0, 4, 1], [0, 0, 2, 1], [9, 9, 10, 10]])


def run(device, boxes, scores, idxs=None, **options):
    idxs = None if idxs is None else idxs.to(device)
    return soft_nms(boxes.to(device), scores.to(device), idxs=idxs, **options)


def assert_result(result, indices, scores):
    assert result[0].tolist() == indices
    assert_near(result[1], torch.tensor(scores), rtol=3e-7, atol=0)


def assert_as_twin(device, boxes, scores, idxs=None, **options):
    indices, finals = run(device, boxes, scores, idxs, **options)
    expected = twin.soft_nms(boxes, scores, idxs=idxs, **options)
    assert_identical(indices, expected[0])
    assert_near(finals, expected[1], rtol=1e-12 if finals.dtype == torch.float64 else 1e-4, atol=0)


def scene(count, layout="clustered", classes=None):
    torch.manual_seed(count)
    labels = None if classes is None else torch.randint(classes, (count,))
    return LAYOUTS[layout](count), torch.rand(count), labels


@functools.cache
def one_at_a_time(layout, count):
    """Linear decays in float32, from `box_iou`, on scores of which many are equal."""
    boxes, scores, _ = scene(count, layout)
    scores = (scores * 64).ceil() / 64
    overlaps, left, indices, finals = box_iou(boxes, boxes), scores.clone(), [], []
    weights = torch.where(overlaps > 0.25, 1 - overlaps, 1).fill_diagonal_(0).numpy()
    left = left.numpy()
    while left[best := left.argmax()] >= 0.125:
        indices.append(best), finals.append(left[best])
        left *= weights[best]
    return boxes, scores, (torch.tensor(indices), torch.tensor(finals))


def test_gaussian_decay_is_exp_of_minus_squared_iou_over_sigma(device):
    result = run(device, HALF_OVERLAP, torch.tensor([0.9, 0.8, 0.5]), sigma=0.25, iou_threshold=0.9)
    assert_result(result, [0, 2, 1], [0.9, 0.5, 0.8 / math.e])


@pytest.mark.parametrize(("iou_threshold", "last"), [(0.49, 0.4), (0.5, 0.8), (1e300, 0.8)])
def test_linear_decay_applies_strictly_above_the_threshold(device, iou_threshold, last):
    scores = torch.tensor([0.9, 0.8, 0.85])
    result = run(device, HALF_OVERLAP, scores, method="linear", iou_threshold=iou_threshold)
    assert_result(result, [0, 2, 1], [0.9, 0.85, last])


def test_a_score_at_the_threshold_stays_before_and_after_a_decay(device):
    options = {"method": "linear", "score_threshold": 0.7}
    result = run(device, HALF_OVERLAP, torch.tensor([2, 1.4, 0.7]), **options)
    assert_result(result, [0, 1, 2], [2, 0.7, 0.7])
    assert_result(run(device, HALF_OVERLAP, torch.tensor([2, 1.39, 0.69]), **options), [0], [2.0])
    assert_result(run(device, HALF_OVERLAP, torch.full([3], 0.5), **options), [], [])


def test_nan_and_negative_scores_are_dropped_and_zeros_tie(device):
    scores = torch.tensor([math.nan, -0.0, -1e-9, 0.0, math.inf, -math.inf, -0.0, 1e-45])
    result = run(device, disjoint(8), scores, score_threshold=0)
    assert_result(result, [4, 7, 1, 3, 6], [math.inf, 1e-45, 0, 0, 0])


def test_malformed_boxes_neither_decay_nor_are_decayed(device):
    inf, nan = math.inf, math.nan
    odd = [[nan, 0, 4, 4], [0, 0, 4, nan], [4, 4, 0, 0], [2, 2, 2, 2], [-inf, -inf, inf, inf]]
    boxes, scores = torch.tensor([*odd, [0, 0, 4, 4], *odd]), torch.linspace(1, 0.5, 11)
    assert_identical(run(device, boxes, scores), (torch.arange(11), scores))


@pytest.mark.parametrize(("sigma", "last"), [(1e-320, 0.0), (math.inf, 0.25)])
def test_extreme_sigmas_give_no_nan(device, sigma, last):
    boxes = torch.tensor([[0, 0, 1e15, 1e15], [0, 0, 1, 1], [0, 0, 1e15, 1e15]])
    result = run(device, boxes, torch.tensor([1, 0.5, 0.25]), sigma=sigma, score_threshold=0)
    assert_result(result, [0, 1, 2], [1, 0.5, last])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_decays_multiply_in_order_of_selection_and_ties_go_to_the_lower_index(
    backend, device, layout
):
    boxes, scores, expected = one_at_a_time(layout, 150 if backend == "emulated" else 1100)
    options = {"method": "linear", "iou_threshold": 0.25, "score_threshold": 0.125}
    assert_identical(run(device, boxes, scores, **options), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("count", "classes"), [(1, None), (17, 2), (130, 3), (520, None), (520, 3)]
)
def test_matches_the_twin(device, method, count, classes):
    boxes, scores, labels = scene(count, classes=classes)
    assert_as_twin(device, boxes.double(), scores, labels, method=method, score_threshold=0.2)


@pytest.fixture(scope="module", params=[(1100, None, None), (1500, 4, None), (40000, None, 60)])
def on_the_baseline(request):
    """Arguments and their result, found before any test's backend is in place."""
    count, classes, cap = request.param
    inputs, options = (
        scene(count, classes=classes),
        {"max_output": cap, "score_threshold": 0.1 if cap else 0.6},
    )
    with isa("baseline"), threads(1):
        return inputs, options, run("cpu", *inputs, **options)


def test_every_backend_and_thread_count_gives_the_same_bits(on_the_baseline, device):
    inputs, options, expected = on_the_baseline
    with threads(2):
        assert_identical(run(device, *inputs, **options), expected)


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("scores", ["distinct", "equal", "mostly NaN"])
@pytest.mark.parametrize("layout", ["sparse", "overlapping"])
def test_a_cap_gives_the_start_of_the_full_result(device, layout, scores, classes):
    boxes, random, labels = scene(700, layout, classes)
    scores = {
        "distinct": random,
        "equal": torch.ones(700),
        "mostly NaN": random.masked_fill(torch.arange(700) % 9 != 1, math.nan),
    }[scores]
    assert_as_twin(device, boxes.double(), scores, labels, max_output=7)


@pytest.mark.parametrize("cap", [None, 9])
def test_many_small_classes_match_the_twin(device, cap):
    boxes, scores, labels = scene(200, classes=15)
    assert_as_twin(device, boxes.double(), scores, labels, max_output=cap)


@pytest.mark.parametrize("count", [36, 37, 74])
def test_disjoint_boxes_in_score_order_all_come_back(device, count):
    scores = torch.linspace(1, 0.5, count)
    assert_identical(run(device, disjoint(count), scores), (torch.arange(count), scores))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_class_with_empty_boxes_runs_to_its_end(device, dtype):
    """The other boxes are so low that the first one's decay drops them."""
    boxes, scores = torch.tensor([[0.0, 0, 9, 9]]).repeat(8500, 1), torch.full([8500], 0.002)
    boxes[::100], scores[::100] = lattice(85) + 20, torch.rand(85) + 0.1
    boxes[::300] = math.nan
    assert_as_twin(device, boxes.to(dtype), scores)


@pytest.mark.parametrize("count", [40, 600])
def test_classes_of_any_values_stay_apart(device, count):
    boxes, scores, labels = scene(count, "overlapping", 4)
    expected = twin.soft_nms(boxes, scores, idxs=labels)[0]
    for values in [0, 257, -(2**63), 2**53 + 1], [0.5, -0.5, math.nan, math.inf]:
        assert_identical(
            run(device, boxes.double(), scores, torch.tensor(values)[labels])[0], expected
        )


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_any_dtype_gives_float32_unless_it_is_float64(device, dtype):
    boxes, scores = lattice(40), torch.randperm(40).float()
    wide = torch.float32 if dtype in FLOATS[:3] else torch.float64
    indices, finals = run(device, boxes.to(wide), scores.to(wide))
    expected = indices, finals.to(torch.float64 if dtype == torch.float64 else torch.float32)
    assert_identical(run(device, boxes.to(dtype), scores), expected)
    assert_identical(run(device, boxes, scores.to(dtype)), expected)


def test_any_strides_work(device):
    inputs = [tensor.to(device) for tensor in scene(50, classes=2)]
    for layouts in zip(*map(awkward_layouts, inputs), strict=True):
        assert_identical(run(device, *layouts), run(device, *inputs))


@pytest.mark.parametrize(("count", "cap"), [(0, None), (0, 3), (5, 0)])
def test_no_boxes_or_a_cap_of_zero_give_empty_results(device, count, cap):
    expected = torch.empty(0, dtype=torch.int64), torch.empty(0)
    assert_identical(run(device, disjoint(count), torch.rand(count), max_output=cap), expected)


def test_a_large_job_in_which_nothing_takes_part_gives_empty_results(device):
    for labels in None, torch.arange(600):
        assert_result(run(device, disjoint(600), torch.zeros(600), labels), [], [])


def test_half_a_million_disjoint_boxes_come_back_sorted():
    scores = torch.rand(500_000).half().float()
    expected = scores.sort(descending=True, stable=True)
    assert_identical(soft_nms(disjoint(500_000), scores, score_threshold=0), expected[::-1])


@pytest.mark.parametrize("method", METHODS)
def test_agrees_with_opencv(method):
    cv2 = pytest.importorskip("cv2")
    boxes, scores = workloads.clustered_boxes(300).round(), workloads.scores(300)
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).int().numpy()
    code = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    finals, indices = cv2.dnn.softNMSBoxes(rectangles, scores.numpy(), 1e-3, 0.3, 0, 0.5, code)
    expected = torch.from_numpy(indices).long(), torch.from_numpy(finals)
    torch.testing.assert_close(soft_nms(boxes, scores, method), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "hard"}, ValueError, "method must be 'gaussian' or 'linear', got 'hard'"),
        ({"sigma": 0}, ValueError, "sigma must be positive, got 0"),
        ({"sigma": math.nan}, ValueError, "sigma must be positive"),
        ({"iou_threshold": -0.1}, ValueError, "iou_threshold must be zero or more, got -0.1"),
        ({"score_threshold": -1}, ValueError, "score_threshold must be zero or more"),
        ({"score_threshold": math.nan}, ValueError, "score_threshold must be zero or more"),
        ({"max_output": -1}, ValueError, "max_output must be zero or more, got -1"),
        ({"boxes": torch.zeros(3, 5)}, RuntimeError, r"boxes must have shape \[N, 4\]"),
        ({"scores": torch.zeros(2)}, RuntimeError, r"scores must have shape \[N\].*got \[2\]"),
        ({"idxs": torch.zeros(3, 1)}, RuntimeError, r"idxs must have shape \[N\].*got \[3, 1\]"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        soft_nms(**{"boxes": HALF_OVERLAP, "scores": torch.ones(3), **options})


def test_passes_opcheck(device):
    inputs = [tensor.to(device) for tensor in scene(20, classes=2)]
    torch.library.opcheck(torch.ops.rcnn_ops.soft_nms, (*inputs, False, 0.5, 0.3, 1e-3, 9))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_onnx_export_says_why_it_cannot_work(tmp_path):
    with pytest.raises(NotImplementedError, match="ONNX has no Soft-NMS operator"):
        torch.onnx.export(AsModule(soft_nms), scene(5)[:2], tmp_path / "model.onnx", dynamo=False)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("count", "classes", "launches"), [(512, 3, 1), (513, None, 2), (513, 3, 3), (1025, 3, 5)]
)
def test_takes_a_fixed_number_of_launches_and_one_sync(emulator, count, classes, launches):
    inputs = scene(count, classes=classes)
    assert emulator.counts(lambda: run("cpu", *inputs, max_output=2)) == (launches, 0, 1)
