import functools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.workloads import clustered_boxes, real_detections, sparse_boxes
from rcnn_ops import batched_nms, batched_nms_rotated, box_iou, nms, padded_nms

from .helpers import FLOATS, INTEGERS, assert_identical, awkward_layouts, threads
from .nms_inputs import LAYOUTS, chain, disjoint, torchvision_nms
from .reference import nms as reference

THRESHOLDS = 0, 1e-5, 3e-5, 0.2, 0.5, 0.95, 1


def run(device, boxes, scores, iou_threshold, idxs=None, max_output=None):
    boxes, scores = torch.as_tensor(boxes).to(device), torch.as_tensor(scores).to(device)
    if idxs is None:
        return nms(boxes, scores, iou_threshold, max_output).cpu()
    idxs = torch.as_tensor(idxs).to(device)
    return batched_nms(boxes, scores, idxs, iou_threshold, max_output).cpu()


@functools.cache
def problem(layout, count, iou_threshold, classes=0):
    """The arguments of `run` and the right answer, computed once for all backends."""
    torch.manual_seed(count)
    idxs = torch.randint(classes, (count,)) if classes else None
    args = LAYOUTS[layout](count), torch.rand(count), iou_threshold, idxs
    return args, torchvision_nms(*args)


def behind_bystanders(boxes, scores, iou_threshold, expected):
    """The same problem after many better boxes that touch nothing, which the CPU has to index."""
    count = 9000
    bystanders = disjoint(count).to(boxes) - 10**4
    args = torch.cat([bystanders, boxes]), torch.cat([scores.new_full([count], 2), scores])
    return (*args, iou_threshold), torch.cat([torch.arange(count), count + expected])


# Around a vector, a warp, the sort by counting, the rounds, a leaf or block, and a sorted run.
@pytest.mark.parametrize(
    "count", [0, 1, 2, 9, 32, 33, 128, 129, 161, 256, 257, 512, 513, 1024, 1025, 4097]
)
def test_matches_torchvision_at_every_size(backend, device, count):
    if backend == "emulated" and count == 4097:
        pytest.skip("the test of the launches checks this size's result")
    for layout, classes in ("sparse", 0), ("clustered", 3):
        args, expected = problem(layout, count, 0.5, classes)
        assert_identical(run(device, *args), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_is_exact_for_any_layout_and_threshold(backend, device, layout):
    for threshold in (0, 0.5) if backend == "emulated" else THRESHOLDS:
        args, expected = problem(layout, 600 if backend == "emulated" else 1500, threshold)
        assert_identical(run(device, *args), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_index_is_exact_for_any_layout_and_threshold(backend, layout):
    if backend != "cpu":
        pytest.skip("only the CPU has an index")
    for threshold in THRESHOLDS:
        (boxes, scores, *_), kept = problem(layout, 1500, threshold)
        args, expected = behind_bystanders(boxes, scores, threshold, kept)
        assert_identical(run("cpu", *args), expected)


@functools.cache
def random_problems(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    problems = []
    for _ in range(3):
        count = rng.randrange(1, 900)
        boxes = rng.choice(list(LAYOUTS.values()))(count).to(rng.choice(FLOATS))
        scores = torch.randn(count).to(rng.choice(FLOATS))
        idxs = rng.choice([None, torch.randint(rng.choice([2, 1200]), (count,))])
        threshold, cap = rng.random(), rng.choice([None, rng.randrange(count)])
        expected = reference.nms(boxes, scores, threshold, idxs)[:cap]
        problems.append(((boxes, scores, threshold, idxs, cap), expected))
    return problems


@pytest.mark.parametrize("seed", range(4))
def test_random_problems_match_the_twin(device, seed):
    for args, expected in random_problems(seed):
        assert_identical(run(device, *args), expected)


def test_kept_boxes_are_those_that_box_iou_leaves(device):
    (boxes, scores, threshold, _), _ = problem("lattice", 1000, 0.3)
    order = scores.argsort(descending=True, stable=True)
    kept = torch.isin(order, run(device, boxes, scores, threshold))
    ranked = boxes[order].to(device)
    suppresses = (box_iou(ranked, ranked) > threshold).triu(1).cpu()
    assert_identical(kept, ~suppresses[kept].any(0))


@pytest.mark.sanitize
@pytest.mark.parametrize("flipped", [False, True])
def test_a_long_chain_keeps_every_second_box(backend, device, flipped):
    count = 300 if flipped and backend == "emulated" else 4200  # once ranked, the two are alike
    boxes, order = chain(count), torch.arange(count)
    boxes[0] -= 100  # so that every later warp starts with a suppressed box
    places = order.flip(0) if flipped else order
    expected = torch.cat([places[:1], places[1::2]])
    assert_identical(run(device, boxes[places], -places.float(), 0.5), expected)


@pytest.mark.parametrize("layout", ["chain", "disjoint", "lattice", "malformed", "sparse"])
def test_scores_that_follow_the_places_are_exact(backend, layout):
    if backend != "cpu":
        pytest.skip("only the CPU makes use of that")
    boxes = LAYOUTS[layout](1500)
    for scores, threshold in (boxes[:, 0], 0), (-boxes[:, 3], 0.3), (boxes[:, 2], 0.6):
        expected = torchvision_nms(boxes, scores, threshold)
        assert_identical(run("cpu", boxes, scores, threshold), expected)


def test_boxes_meet_those_kept_long_before_them(device):
    boxes, scores = clustered_boxes(9000, objects=8), torch.rand(9000).half()
    assert_identical(run(device, boxes, scores, 0.3), torchvision_nms(boxes, scores, 0.3))


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["all sizes", "thin", "outlier"])
def test_oversized_boxes_among_many_are_still_compared(layout):
    (boxes, scores, threshold, _), kept = problem(layout, 17000, 0)
    args, expected = behind_bystanders(boxes, scores, threshold, kept)
    assert_identical(run("cpu", *args), expected)


@pytest.mark.cpu
def test_a_million_boxes_give_the_answer_of_each_tile_of_them():
    (boxes, scores, threshold, _), kept = problem("lattice", 1000, 0.5)
    tiles = (boxes + 10 * disjoint(1000)[:, None, [0, 1, 0, 1]]).flatten(0, 1)
    expected = (kept[:, None] + 1000 * torch.arange(1000)).flatten()
    assert_identical(run("cpu", tiles, scores.repeat(1000), threshold), expected)


@pytest.mark.cuda
def test_a_million_boxes_need_under_200_mb_on_a_card():
    boxes, scores = clustered_boxes(10**6, image=(11000, 19000)), torch.rand(10**6)
    inputs = boxes.cuda(), scores.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_identical(nms(*inputs, 0.5), nms(boxes, scores, 0.5))
    assert torch.cuda.max_memory_allocated() - before < 200e6
    assert_identical(nms(*inputs, 0.5, 70_000), nms(boxes, scores, 0.5, 70_000))


@pytest.mark.cuda
def test_calls_that_compete_for_a_card_from_many_threads_stay_exact():
    """The emulator runs one block at a time, so only here do blocks really wait for each other."""

    def repeat(layout, cap):
        boxes, scores = LAYOUTS[layout](20000), torch.rand(20000)
        expected = nms(boxes, scores, 0.3, cap)
        with torch.cuda.stream(torch.cuda.Stream()):
            boxes, scores = boxes.cuda(), scores.cuda()
            for result in [nms(boxes, scores, 0.3, cap) for _ in range(20)]:
                assert_identical(result, expected)

    with ThreadPoolExecutor(8) as pool:
        layouts = ["clustered", "sparse", "chain", "overlapping"]
        list(pool.map(repeat, 2 * layouts, 4 * [None] + 4 * [700]))


@pytest.mark.parametrize("classes", [0, 5])
def test_the_cap_gives_a_prefix(device, classes):
    args, expected = problem("clustered", 1100, 0.3, classes)
    for cap in 0, 1, 30, 129, len(expected) - 1, len(expected), 2**62:
        assert_identical(run(device, *args, cap), expected[:cap])


@pytest.mark.cpu
def test_the_cap_gives_a_prefix_wherever_it_falls_among_the_tables():
    args, expected = problem("sparse", 1500, 0.5)
    for cap in range(200, len(expected), 7):
        assert_identical(run("cpu", *args, cap), expected[:cap])


def test_a_cap_that_only_the_worst_boxes_fill_is_exact(device):
    count = 17000
    boxes = LAYOUTS["overlapping"](count)
    boxes[999::1000] = disjoint(17)
    expected = torch.tensor([0, *range(999, 16000, 1000)])
    assert_identical(run(device, boxes, -torch.arange(count), 0.5, max_output=17), expected)


@pytest.mark.cpu
@pytest.mark.parametrize("classes", [0, 2, 80])
@pytest.mark.parametrize("layout", ["clustered", "chain"])
def test_any_thread_count_gives_the_same_indices(layout, classes):
    args, expected = problem(layout, 9000, 0.5, classes)
    for count in 1, 2, 3, 8:
        with threads(count):
            for _ in range(5):
                assert_identical(run("cpu", *args), expected)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "labels",
    [[0, 1], [5, 6, 7, 8], [-(2**63), 2**63 - 1], [math.nan, -0.5, math.inf], [0] * 9 + [1]],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
def test_halves_of_the_classes_merge_with_ties_in_index_order(labels, dtype):
    (boxes, scores, threshold, members), _ = problem("clustered", 1600, 0.5, len(labels))
    ties = (scores * 8).floor()
    idxs = torch.tensor(labels)[members]
    expected = torchvision_nms(boxes, ties, threshold, idxs.nan_to_num().unique(False, True)[1])
    scores = ties.to(dtype)
    scores[ties == 0] = -math.inf if dtype.is_floating_point else -(2**63)  # the very last key
    with threads(2):
        assert_identical(batched_nms(boxes, scores, idxs, threshold), expected)
        kept, counts = padded_nms(boxes[None], scores[None], threshold, 2000, idxs[None], 3)
    assert_identical(kept[0, : counts[0]], expected[ties[expected] > 3])
    assert (kept[0, counts[0] :] == -1).all()


@pytest.mark.cpu
def test_any_thread_count_gives_the_same_indices_from_the_index():
    (boxes, scores, threshold, _), kept = problem("clustered", 9000, 0.5, 0)
    args, expected = behind_bystanders(boxes, scores, threshold, kept)
    for count in 1, 2, 3, 8:
        with threads(count):
            for _ in range(5):
                assert_identical(run("cpu", *args), expected)


@functools.cache
def real_problem(kind, first):
    photo = real_detections(kind)[0]
    args = photo["boxes"][first:], photo["scores"][first:], 0.3, photo["labels"][first:]
    return args, torchvision_nms(*args)


@pytest.mark.parametrize("kind", ["faces", "coco"])
def test_real_detections_match_torchvision(backend, device, data, kind):
    args, expected = real_problem(kind, -2000 if backend == "emulated" else 0)
    assert_identical(run(device, *args), expected)


@pytest.mark.parametrize("count", [8, 400])
@pytest.mark.parametrize("dtype", FLOATS)
def test_scores_sort_stably_with_nan_first_and_zeros_equal(device, dtype, count):
    values = [0.0, -0.0, math.nan, -math.inf, math.inf, -math.nan, 0.0, -1.0]
    scores = torch.tensor(values, dtype=dtype).repeat(count // 8)
    places = torch.tensor([2, 2, 0, 4, 1, 0, 2, 3]).repeat(count // 8)
    assert_identical(run(device, disjoint(count), scores, 0.5), places.argsort(stable=True))


@pytest.mark.cpu
@pytest.mark.parametrize("count", [170, 3000, 140_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scores_sort_stably_however_they_are_spread(dtype, count):
    noise, picks = torch.rand(count, dtype=dtype), torch.randint(5, (count,))
    bunched = (picks + noise * 10.0 ** -(3 * picks)).where(noise < 0.99, -math.inf)
    for scores in noise, bunched, (noise * 99).round(), noise.sort(descending=True)[0], picks:
        order = run("cpu", torch.zeros(count, 4), scores, 1)
        assert_identical(order, scores.argsort(descending=True, stable=True))


@pytest.mark.parametrize("count", [20, 400])
def test_64_bit_scores_order_exactly(device, count):
    steps = torch.randperm(count)
    extremes = torch.where(steps < 9, -(2**63) + steps, 2**63 - count + steps)
    for scores in 1 + steps.double() * 2**-52, 2**62 + steps, extremes:
        assert_identical(run(device, disjoint(count), scores, 0.5), steps.argsort(descending=True))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_ties_on_the_first_and_the_last_key_stay_in_index_order(device, dtype):
    ends = [-math.inf, 0, math.nan] if dtype.is_floating_point else [-(2**63), 0, 2**63 - 1]
    picks = torch.randint(3, (2100,))
    order = run(device, disjoint(2100), torch.tensor(ends, dtype=dtype)[picks], 0.5)
    assert_identical(order, picks.argsort(descending=True, stable=True))


def test_equal_scores_stay_in_index_order(device):
    order = torch.arange(1001)
    assert_identical(run(device, disjoint(1001), torch.ones(1001), 0.5, order % 7), order)


def test_the_threshold_is_strict_and_rounded_to_the_dtype_of_the_iou(device):
    boxes = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])
    assert run(device, boxes, [2.0, 1.0], 0.3).tolist() == [0, 1]
    assert run(device, boxes, [2.0, 1.0], 0.3 - 1e-12).tolist() == [0, 1]
    assert run(device, boxes.double(), [2.0, 1.0], 0.3 - 1e-12).tolist() == [0]
    assert run(device, boxes[[0, 0]], [2.0, 1.0], math.inf).tolist() == [0, 1]


def test_nan_empty_and_inverted_boxes_are_kept(device):
    boxes = [[0, 0, 9, 9], [math.nan, 0, 9, 9], [3, 3, 3, 3], [9, 9, 0, 0], [9, 0, 0, 9]] * 2
    assert run(device, boxes, [1.0] * 10, 0).tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9]


def test_mostly_empty_boxes_leave_the_others_to_suppress_each_other(device):
    boxes, scores = clustered_boxes(900), torch.rand(900)
    boxes[100:] = 0
    assert_identical(run(device, boxes, scores, 0.5), torchvision_nms(boxes, scores, 0.5))


def test_classes_are_compared_and_coordinates_never_shifted(device):
    assert run(device, [[-9.0, -9, -1, -1]] * 2, [1.0, 1.0], 0.5, [0, 1]).tolist() == [0, 1]
    for far in math.nan, 1e9:
        boxes = [[1.0, 1, 2, 2], [1, 1, 2, 2], [0, 0, far, far]]
        assert run(device, boxes, [3.0, 2.0, 1.0], 0.5, [79, 79, 0]).tolist() == [0, 2]


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([-(2**63), 2**63 - 1, 2**63 - 2, 0, 2**32]),
        torch.tensor([0.25, 0.5, -0.0, 0.0, math.inf]),
        torch.tensor([1, 1 + 2**-52], dtype=torch.float64),
        torch.tensor([True, False]),
    ],
    ids=["int64", "float32", "float64", "bool"],
)
def test_classes_may_have_any_values(device, labels):
    for count in 60, 400:
        idxs = labels[torch.randint(len(labels), (count,))]
        args = clustered_boxes(count), torch.rand(count), 0.5, idxs
        assert_identical(run(device, *args), torchvision_nms(*args))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_any_dtype_serves_for_any_input(device, dtype):
    boxes, scores = clustered_boxes(200, image=(90, 90)).clamp(0, 127), torch.rand(200) * 100
    idxs = torch.randint(3, (200,))
    for args in (
        (boxes.to(dtype), scores, 0.5, idxs),
        (boxes, scores.to(dtype), 0.5, idxs.to(dtype)),
    ):
        assert_identical(run(device, *args), reference.nms(*args))


def test_float64_boxes_keep_their_precision_in_the_tables_and_the_index(backend, device):
    args = sparse_boxes(1100).double() * 1e-6 + 1e6, torch.rand(1100), 0.4
    expected = torchvision_nms(*args)
    assert_identical(run(device, *args), expected)
    if backend == "cpu":
        args, expected = behind_bystanders(*args, expected)
        assert_identical(run(device, *args), expected)


def test_any_strides_and_offsets_work(device):
    (boxes, scores, threshold, idxs), expected = problem("clustered", 300, 0.5, 3)
    layouts = (awkward_layouts(tensor.to(device)) for tensor in (boxes, scores, idxs))
    for inputs in zip(*layouts, strict=True):
        assert_identical(batched_nms(*inputs, threshold), expected)


def test_batched_nms_of_no_boxes_needs_no_other_argument(device):
    result = batched_nms(torch.empty(0, device=device), None, None, None)
    assert_identical(result, torch.empty(0, dtype=torch.int64))
    assert result.device.type == device.type


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b, s: nms(b[0], s, 0.5), RuntimeError, r"boxes .* \[N, 4\], got \[4\]"),
        (lambda b, s: nms(b[:, :3], s, 0.5), RuntimeError, r"boxes .* \[N, 4\], got \[5, 3\]"),
        (lambda b, s: nms(b, b, 0.5), RuntimeError, r"scores .* \[N\] .* got \[5, 4\]"),
        (lambda b, s: batched_nms(b, s, s[1:], 0.5), RuntimeError, r"idxs .* \[5, 4\], got \[4\]"),
        (lambda b, s: nms(b, s.cfloat(), 0.5), RuntimeError, "scores must be float16"),
        (lambda b, s: nms(b, s, -0.1), ValueError, "iou_threshold .* got -0.1"),
        (lambda b, s: nms(b, s, math.nan), ValueError, "iou_threshold .* got nan"),
        (lambda b, s: nms(b, s, 0.5, -1), ValueError, "max_output .* got -1"),
        (
            lambda b, s: nms(b[0].expand(2**30 + 1, 4), s[0].expand(2**30 + 1), 0.5),
            RuntimeError,
            "at most 1073741824 boxes",
        ),
    ],
)
def test_bad_input_is_named(device, call, error, message):
    with pytest.raises(error, match=message):
        call(sparse_boxes(5).to(device), torch.rand(5, device=device))


@pytest.mark.cuda
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match=r"boxes and scores .* cuda:0 and cpu"):
        nms(sparse_boxes(5).cuda(), torch.rand(5), 0.5)


@pytest.mark.emulated
@pytest.mark.parametrize(("count", "launches"), [(1024, 2), (4097, 3)])
def test_takes_a_launch_or_two_to_rank_one_to_decide_and_one_sync(emulator, count, launches):
    args, expected = problem("clustered", count, 0.5, 3)
    counts = emulator.counts(lambda: assert_identical(run("cpu", *args), expected))
    assert counts == (launches, 0, 1)


@pytest.mark.emulated
def test_a_million_boxes_need_under_200_mb_of_scratch(emulator):
    def allocated(function, columns, count):
        boxes, scores = torch.zeros(count, columns, dtype=torch.float64), torch.zeros(count)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            function(boxes, scores, scores, 0.5, 1)
        return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())

    # Once boxes are sorted, the scratch grows in proportion to them. The result takes 8 MB more.
    for function, columns in (batched_nms, 4), (batched_nms_rotated, 5):
        some, more = allocated(function, columns, 20_000), allocated(function, columns, 30_000)
        assert 50e6 < some + 98 * (more - some) < 192e6


def test_boxes_beyond_the_first_window_meet_every_kept_box(backend, device):
    if backend == "cpu":
        pytest.skip("only CUDA has windows")
    # Most boxes are copies of the best one or take no part, which keeps the emulator's work small.
    count, taking_part = 2**17, 2**16 + 333
    boxes = torch.tensor([-9.0, -9, -1, -1]).repeat(count, 1)
    scores, idxs = -torch.arange(count), torch.zeros(count, dtype=torch.int64)
    for first, layout in (1, "malformed"), (2**16 - 200, "sparse"):
        boxes[first : first + 600] = LAYOUTS[layout](600)
        idxs[first : first + 600] = torch.randint(2, (600,))
    expected = torchvision_nms(boxes[:taking_part], scores[:taking_part], 0.1, idxs[:taking_part])
    boxes, scores, idxs = (tensor[None].to(device) for tensor in (boxes, scores, idxs))
    found = padded_nms(boxes, scores, 0.1, 2**15, idxs, -taking_part)
    assert_identical(found, reference.padded([expected], 2**15))
