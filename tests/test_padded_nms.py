import math

import pytest
import torch

from benchmarks.workloads import clustered_boxes
from rcnn_ops import padded_nms

from .helpers import FLOATS, assert_identical, awkward_layouts, threads
from .nms_inputs import disjoint, torchvision_nms
from .reference.nms import padded


def batch(images, count, objects=None):
    boxes = clustered_boxes(images * count, objects=objects or count // 20 + 1)
    shape = images, count
    return boxes.view(*shape, 4), torch.rand(shape), torch.randint(3, shape)


def check(device, boxes, scores, cap, idxs=None, score_threshold=None):
    rows = []
    for image in range(len(boxes)):
        kept = torchvision_nms(
            boxes[image], scores[image], 0.5, None if idxs is None else idxs[image]
        )
        rows.append(
            kept if score_threshold is None else kept[scores[image, kept] > score_threshold]
        )
    idxs = None if idxs is None else idxs.to(device)
    result = padded_nms(boxes.to(device), scores.to(device), 0.5, cap, idxs, score_threshold)
    assert_identical(result, padded(rows, cap))


@pytest.mark.parametrize(
    ("images", "count", "cap"),
    [(0, 5, 3), (2, 0, 3), (2, 5, 0), (1, 1, 1), (3, 70, 500), (3, 1100, 40), (70, 40, 9)],
)
def test_each_image_matches_torchvision(device, images, count, cap):
    boxes, scores, idxs = batch(images, count)
    check(device, boxes, scores, cap)
    check(device, boxes, scores, cap, idxs, 0.4)


def test_a_batch_with_one_block_for_each_image_is_exact(device):
    boxes, scores, idxs = batch(70, 2100, objects=10)
    scores[2:] -= 0.99
    check(device, boxes, scores, 2000, idxs, 0)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_images_with_few_or_no_boxes_taking_part_are_exact(device, dtype):
    boxes, scores, idxs = batch(3, 10000, objects=20)
    scores[1] = 0
    check(device, boxes.to(dtype), scores.to(dtype), 100, idxs, 0.95)


def test_lists_that_take_two_merges_keep_their_order(device):
    scores = torch.randint(-2000, 20, (2, 135_000), dtype=torch.int16)
    scores[1, 1024:9000] = 0  # runs that are empty
    boxes = disjoint(135_000).expand(2, -1, -1)
    found = padded_nms(boxes.to(device), scores.to(device), 0.5, 1400, score_threshold=0)
    order = scores.argsort(descending=True, stable=True)
    rows = [row[:count] for row, count in zip(order, (scores > 0).sum(1), strict=True)]
    assert_identical(found, padded(rows, 1400))


def test_there_is_no_hidden_top_k(device):
    boxes = torch.tensor([-20.0, -20, -10, -10]).repeat(2, 24000, 1)
    boxes[:, -3:] = disjoint(3)
    indices, counts = padded_nms(boxes.to(device), torch.ones(2, 24000, device=device), 0.5, 5)
    assert indices.tolist() == [[0, 23997, 23998, 23999, -1]] * 2
    assert counts.tolist() == [4, 4]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64])
def test_the_boxes_that_take_part_are_those_where_torch_finds_the_score_above(device, dtype):
    values = [0.1, 0.3, -0.0, 0, 2, -2, -1, 1, 7e4]
    values += [math.nan, math.inf, -math.inf] if dtype.is_floating_point else []
    scores = torch.tensor([values], dtype=torch.float64).to(dtype)
    for threshold in 0.1, 0.3, 0, -0.0, -1.5, 1, 1e30, -1e30, math.inf, -math.inf:
        check(device, disjoint(len(values))[None], scores, len(values), None, threshold)


def test_any_strides_and_offsets_work(device):
    inputs = [tensor.to(device) for tensor in batch(3, 50)]
    expected = padded_nms(*inputs[:2], 0.5, 20, inputs[2])
    for boxes, scores, idxs in zip(*map(awkward_layouts, inputs), strict=True):
        assert_identical(padded_nms(boxes, scores, 0.5, 20, idxs), expected)
    check(device, inputs[0][:1].expand(3, -1, -1), inputs[1].cpu(), 20)


@pytest.mark.cpu
@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_thread_count_gives_the_same_indices(count):
    boxes, scores, idxs = batch(3, 4500)
    with threads(count):
        check("cpu", boxes, scores, 1000, idxs)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b, s: padded_nms(b[0], s, 0.5, 3), RuntimeError, r"\[B, N, 4\], got \[5, 4\]"),
        (lambda b, s: padded_nms(b, s[0], 0.5, 3), RuntimeError, r"scores .* \[B, N\] .* \[5\]"),
        (lambda b, s: padded_nms(b, s, 0.5, 3, s[:1]), RuntimeError, r"idxs .* got \[1, 5\]"),
        (lambda b, s: padded_nms(b, s, 0.5, -3), ValueError, "max_output .* got -3"),
        (lambda b, s: padded_nms(b, s, 0.5, 3, None, math.nan), ValueError, "score_threshold"),
    ],
)
def test_bad_input_is_named(device, call, error, message):
    boxes, scores, _ = batch(2, 5)
    with pytest.raises(error, match=message):
        call(boxes.to(device), scores.to(device))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("images", "count", "launches"), [(8, 300, 2), (1, 90000, 3), (2, 90000, 4)]
)
def test_a_batch_takes_one_set_of_launches_and_no_sync(emulator, images, count, launches):
    boxes, scores, idxs = batch(images, count)
    counts = emulator.counts(lambda: padded_nms(boxes, scores, 0.5, 100, idxs, 0.9))
    assert counts == (launches, 0, 0)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [500, 20000])
def test_a_cuda_graph_replays_on_new_scores(count):
    boxes, scores, idxs = (tensor.cuda() for tensor in batch(2, count))
    padded_nms(boxes, scores, 0.5, 100, idxs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = padded_nms(boxes, scores, 0.5, 100, idxs)
    scores.uniform_()
    graph.replay()
    assert_identical(result, padded_nms(boxes.cpu(), scores.cpu(), 0.5, 100, idxs.cpu()))
