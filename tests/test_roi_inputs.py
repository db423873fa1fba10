"""What the RoI ops have in common: their arguments, bad boxes, and use as modules."""

import copy
import inspect
import io
import math
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torchvision

import rcnn_ops
from tests.catalogue import AsModule
from tests.helpers import (
    FLOATS,
    INTEGERS,
    assert_identical,
    assert_near,
    awkward_layouts,
    gradients,
    threads,
)
from tests.roi_helpers import LAYOUTS, ramp, random_rois, turned


@dataclass
class Pool:
    """An op that is called with upright boxes, which it turns if it takes rotated ones."""

    function: Callable
    backward_launches: int
    position_sensitive: bool = False
    degrees: int | None = None

    def __call__(self, input, boxes, *args):
        listed = not isinstance(boxes, torch.Tensor)
        return self.function(input, [*map(self.rows, boxes)] if listed else self.rows(boxes), *args)

    def rows(self, boxes):
        return boxes if self.degrees is None else turned(boxes, self.degrees)

    def bins(self, size):
        return size**2 if self.position_sensitive else 1

    def fit(self, features, size):
        """The features, with some channels repeated if the bins must divide them."""
        channels = features.shape[1]
        wanted = torch.arange(channels + -channels % self.bins(size), device=features.device)
        return features[:, wanted % max(channels, 1)].contiguous()

    def noise(self, shape, size, device="cpu"):
        return self.fit(torch.randn(shape, device=device), size)


POOLS = {
    "roi_align": Pool(rcnn_ops.roi_align, 4),
    # With one sample in a bin, few channels take the CPU's direct path.
    "roi_align_once": Pool(partial(rcnn_ops.roi_align, sampling_ratio=1), 4),
    "roi_pool": Pool(rcnn_ops.roi_pool, 2),
    "ps_roi_align": Pool(rcnn_ops.ps_roi_align, 2, position_sensitive=True),
    "ps_roi_pool": Pool(rcnn_ops.ps_roi_pool, 2, position_sensitive=True),
    "roi_align_rotated": Pool(rcnn_ops.roi_align_rotated, 4, degrees=30),
}


@pytest.fixture(params=POOLS.values(), ids=list(POOLS))
def pool(request):
    return request.param


def pooled_and_gradient(pool, features, boxes, size=3):
    return gradients(lambda x: pool(x, boxes, size), features)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_dtype_and_layout_gives_the_float32_result_rounded_once(device, pool, dtype):
    features = pool.noise((2, 24, 9, 11), 3, device).to(dtype)
    rois = random_rois(4, features.shape).to(device)
    wide = features if dtype == torch.float64 else features.float()
    expected = [one.to(dtype) for one in pooled_and_gradient(pool, wide, rois)]
    last = features.contiguous(memory_format=torch.channels_last)
    shifted_last = awkward_layouts(last.permute(0, 2, 3, 1))[0].permute(0, 3, 1, 2)
    for layout in features, last, shifted_last, *awkward_layouts(features):
        actual = pooled_and_gradient(pool, layout, rois)
        assert actual[0].is_contiguous()
        assert_identical(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_comes_in_the_layout_of_the_input(device, pool, layout):
    features = pool.noise((2, 5, 6, 7), 3, device).contiguous(memory_format=layout)
    _, grad = pooled_and_gradient(pool, features, random_rois(2, features.shape).to(device))
    assert grad.stride() == features.stride()


@pytest.mark.sanitize
def test_the_strides_of_boxes_and_output_gradients_change_nothing(device, pool):
    features = pool.noise((2, 20, 6, 7), 3, device).requires_grad_()
    rois = random_rois(4, features.shape).to(device)
    pooled = pool(features, rois, 3)
    for layout in awkward_layouts(pool.rows(rois)):
        assert_identical(pool.function(features, layout, 3), pooled)
    expanded = torch.randn_like(pooled[:, :, :1, :1]).expand_as(pooled)
    grad = torch.randn_like(pooled)
    for layout in expanded, grad.contiguous(memory_format=LAYOUTS[1]), *awkward_layouts(grad):
        actual, expected = (
            torch.autograd.grad(pooled, features, one, retain_graph=True)
            for one in (layout, layout.contiguous())
        )
        assert_identical(actual, expected)


def test_boxes_of_any_dtype_are_read_exactly(device, pool):
    features = pool.fit(ramp(device), 2)
    rois = pool.rows(torch.tensor([[0.0, 1, 0, 5, 4], [0, 2, 2, 10, 4]], device=device))
    expected = pool.function(features, rois, 2)
    for dtype in FLOATS + INTEGERS:
        assert_identical(pool.function(features, rois.to(dtype), 2), expected)
        assert_identical(pool.function(features, (rois[:, 1:].to(dtype),), (2, 2)), expected)


@pytest.mark.parametrize("images", [3, 64, 65, 300])
def test_a_list_of_bfloat16_boxes_reads_the_right_images(device, pool, images):
    features = torch.arange(images, device=device).float().view(-1, 1, 1, 1)
    box = torch.tensor([[0, 0, 0.5, 0.25]], dtype=torch.bfloat16, device=device)
    counts = torch.arange(images) % 3
    boxes = [box.expand(count, 4) for count in counts.tolist()]
    pooled = pool(features.expand(-1, 1, 2, 2), boxes, 1)
    assert_identical(pooled, features.repeat_interleave(counts.to(device), 0))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "bad", [[0, math.nan, 1, 4, 4], [0, 1, 1, math.inf, 4], [0, 1, -math.inf, 4, 4]]
)
def test_a_non_finite_roi_gives_nan_and_no_gradient(device, pool, bad):
    features = pool.fit(ramp(device), 2).requires_grad_()
    rois = torch.tensor([[0, 0, 1, 3, 5], bad, [0, 2, 2, 5, 4]], device=device)
    pooled, expected = pool(features, rois, 2), pool(features, rois[::2], 2)
    assert pooled[1].isnan().all()
    assert_identical(pooled[::2], expected)
    assert_identical(*(torch.autograd.grad(y.square().sum(), features) for y in (pooled, expected)))


@pytest.mark.sanitize
@pytest.mark.parametrize("index", [-1, 1, 1e30, math.nan])
def test_a_bad_image_index_raises_on_the_cpu_and_gives_nan_on_cuda(device, backend, pool, index):
    features = pool.fit(ramp(device), 3)
    rois = torch.tensor([[index, 1.0, 1, 4, 4]], device=device)
    if backend == "cpu":
        with pytest.raises(IndexError, match=r"boxes\[0\] .* image index in \[0, 1\), got"):
            pool(features, rois, 3)
    else:
        pooled, grad = pooled_and_gradient(pool, features, rois)
        assert pooled.isnan().all()
        assert not grad.any()


def test_a_roi_outside_the_map_reads_nothing(device, pool):
    features = torch.full((1, pool.bins(3), 6, 6), math.inf, device=device)
    rois = torch.tensor([[0.0, 9, 9, 12, 12], [0, -9, 1, -4, 4], [0, 1, 9, 4, 12]], device=device)
    pooled, grad = pooled_and_gradient(pool, features, rois)
    assert not pooled.any()
    assert not grad.any()


@pytest.mark.parametrize("strides", [(1 << 20, 1, 1024, 1), (1, 1, 1 << 21, 2049)])
def test_offsets_past_2_to_the_31_are_right(device, pool, strides):
    # Only the pages that are written become resident.
    storage = torch.empty(2049 << 20, dtype=torch.float16, device=device)
    shape = (2049, 1, 1024, 1024) if strides[0] > 1 else (1, 1, 1025, 500)
    features = storage.as_strided(shape, strides)
    image, _, height, _ = (size - 1 for size in shape)
    features[image, :, -6:, :6] = ramp(device)
    rois = torch.tensor([[0.0, 1, 1, 4, 5]], device=device)
    moved = rois + rois.new_tensor([image, 0, height - 5, 0, height - 5])
    if pool.degrees:
        pool = replace(pool, degrees=90)  # so that moving the samples does not round them
    large, small = (one.expand(-1, pool.bins(2), -1, -1) for one in (features, ramp(device).half()))
    assert_identical(pool(large, moved, 2), pool(small, rois, 2))


@pytest.mark.parametrize(
    ("shape", "count", "size"),
    [
        ((2, 4, 4, 5), 0, 2),
        ((0, 4, 4, 5), 0, 2),
        ((2, 0, 4, 5), 3, 2),
        ((2, 4, 0, 5), 0, 2),
        ((2, 4, 4, 5), 3, 0),
    ],
)
def test_empty_inputs_work(device, pool, shape, count, size):
    size = max(size, int(pool.position_sensitive))  # no bins cannot divide the channels
    features = torch.ones(shape, device=device)
    pooled, grad = pooled_and_gradient(pool, features, features.new_zeros(count, 5), size)
    assert pooled.shape == (count, shape[1] // pool.bins(size), size, size)
    assert grad.shape == shape
    assert pooled.numel() or not grad.any()
    assert pool(features, [], 2).shape == (0, shape[1] // pool.bins(2), 2, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "count", "size"),
    [((1, 3, 60, 50), 300, 7), ((2, 70, 40, 90), 40, 7), ((2, 5, 70, 90), 3000, 2)],
)
def test_thread_count_changes_nothing(pool, layout, shape, count, size):
    features = pool.noise(shape, size).contiguous(memory_format=layout)
    rois = random_rois(count, shape)
    with threads(1):
        expected = pooled_and_gradient(pool, features, rois, size)
    for number in 2, 7:
        with threads(number):
            assert_identical(pooled_and_gradient(pool, features, rois, size), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_thread_count_changes_nothing_for_a_colour_image(pool, layout, dtype):
    image = pool.noise((1, 3, 60, 50), 2).to(dtype, memory_format=layout)
    rois = random_rois(2000, image.shape)
    with threads(1):
        expected = pooled_and_gradient(pool, image, rois, 2)
    for number in 2, 7:
        with threads(number):
            assert_identical(pooled_and_gradient(pool, image, rois, 2), expected)


def test_block_order_changes_nothing(emulator, pool):
    features = pool.noise((1, 8, 12, 12), 3)
    rois = random_rois(40, features.shape)
    expected = pooled_and_gradient(pool, features, rois)
    emulator.seed(5)
    assert_identical(pooled_and_gradient(pool, features, rois), expected)


def test_an_output_too_large_for_the_caches_equals_its_pieces(pool):
    features = pool.noise((1, 75, 9, 9), 7).requires_grad_()
    rois = random_rois(1200, features.shape)
    whole, pieces = (
        pool(features, rois, 7),
        torch.cat([pool(features, r, 7) for r in rois.chunk(3)]),
    )
    assert_identical(whole, pieces)
    grad = torch.randint_like(whole, 4)
    assert_near(
        *(torch.autograd.grad(y, features, grad)[0] for y in (whole, pieces)), rtol=1e-5, atol=0
    )


def test_launches_are_few_and_nothing_syncs(emulator, pool):
    features, boxes = torch.randn(2, 4, 6, 6, requires_grad=True), [torch.rand(3, 4)] * 2
    assert emulator.counts(lambda: pool(features, boxes, 2)) == (1, 0, 0)
    assert emulator.counts(pool(features, boxes, 2).sum().backward) == (
        pool.backward_launches,
        0,
        0,
    )


def test_the_graph_does_not_keep_the_features_alive(pool):
    features = pool.fit(ramp("cpu"), 2).requires_grad_() * 2
    pooled = pool(features, [torch.rand(1, 4)], 2)
    storage = weakref.ref(features.untyped_storage())
    del features
    assert storage() is None
    pooled.sum().backward()


def test_torch_func_gives_gradients_and_refuses_forward_mode(pool):
    def total(features):
        return pool(features, [torch.tensor([[0.0, 1, 4, 5]])], 2).square().sum()

    features = pool.fit(ramp("cpu"), 2).requires_grad_()
    (expected,) = torch.autograd.grad(total(features), features)
    assert_identical(torch.func.grad(total)(features.detach()), expected)
    assert_identical(torch.autograd.grad(torch.vmap(total)(features[None]), features)[0], expected)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(total, (features,), (features,))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": torch.ones(2, 4)}, AssertionError, r"boxes .* \[K, {row}\], got \[2, 4\]"),
        ({"boxes": [torch.ones(2, 6)]}, AssertionError, r"boxes .* \[L, {box}\], got \[2, 6\]"),
        ({"boxes": [[0, 0, 1, 1]]}, AssertionError, "boxes .* got <class 'list'>"),
        ({"boxes": [torch.ones(1, 4)] * 2}, ValueError, "boxes .* each of the 1 images, got 2"),
        ({"boxes": [torch.ones(1, 4, device="meta")]}, RuntimeError, "got cpu and meta"),
        (
            {"input": torch.ones(1, 1, 0, 6)},
            RuntimeError,
            r"input .* at least 1, got \[1, 1, 0, 6\]",
        ),
        ({"input": torch.ones(1, 6, 6)}, RuntimeError, r"input .* \[N, C, H, W\], got \[1, 6, 6\]"),
        ({"input": torch.ones(1, 1, 6, 6).int()}, RuntimeError, "input must be float16.* got Int"),
        ({"input": torch.ones(1).expand(1, 1, 1 << 16, 1 << 15)}, RuntimeError, r"under 2\^31"),
        ({"output_size": (1, 2, 3)}, ValueError, r"output_size .* got \(1, 2, 3\)"),
        ({"output_size": -1}, RuntimeError, r"output_size .* got \(-1, -1\)"),
        ({"spatial_scale": math.nan}, ValueError, "spatial_scale must be finite, got nan"),
    ],
)
def test_bad_arguments_are_named(pool, change, error, message):
    rois = pool.rows(torch.zeros(1, 5))
    arguments = {"input": pool.fit(ramp("cpu"), 2), "boxes": rois, "output_size": 2, **change}
    if "boxes" in change and error is not AssertionError:  # their shapes are right
        arguments["boxes"] = [pool.rows(one) for one in change["boxes"]]
    with pytest.raises(error, match=message.format(row=rois.shape[1], box=rois.shape[1] - 1)):
        pool.function(*arguments.values())


@pytest.mark.parametrize(
    "name",
    [
        *("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"),
        *("RoIAlign", "RoIPool", "PSRoIAlign", "PSRoIPool", "MultiScaleRoIAlign"),
    ],
)
def test_signatures_are_torchvisions(name):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    ours, theirs = getattr(rcnn_ops, name), getattr(torchvision.ops, name)
    assert parameters(ours) == parameters(theirs)
    if isinstance(ours, type):
        assert parameters(ours.forward) == parameters(theirs.forward)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("RoIAlign", (3, 0.5, 2, True)),
        ("RoIPool", ((2, 3), 1)),
        ("PSRoIAlign", (3, 0.5, 2)),
        ("PSRoIPool", ((2, 3), 0.5)),
        ("RoIAlignRotated", (3, 0.5, 2)),
    ],
)
def test_modules_print_script_trace_pickle_and_copy(name, args):
    module, features = getattr(rcnn_ops, name)(*args), torch.randn(2, 18, 8, 8)
    boxes = list(random_rois(5, features.shape)[:, 1:].chunk(2))
    if name == "RoIAlignRotated":
        boxes = [turned(one, 30) for one in boxes]
        assert repr(module) == f"{name}(output_size=3, spatial_scale=0.5, sampling_ratio=2)"
        expected = gradients(lambda x: rcnn_ops.roi_align_rotated(x, boxes, *args), features)
    else:
        theirs = getattr(torchvision.ops, name)(*args)
        assert repr(module) == repr(theirs)
        expected = gradients(lambda x: theirs(x, boxes), features)
    for form in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        torch.jit.script(module),
        torch.jit.trace(module, (features, boxes[::-1])),
        torch.fx.symbolic_trace(module),
    ):
        torch.testing.assert_close(
            gradients(lambda x, form=form: form(x, boxes), features), expected
        )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["ps_roi_pool", "roi_align_rotated"])
def test_onnx_export_names_the_ops_that_it_lacks(name):
    pytest.importorskip("onnx")
    module = AsModule(lambda features, rois: POOLS[name](features, rois, 1)).eval()
    with pytest.raises(RuntimeError, match=f"ONNX has no operator for .*{name}"):
        torch.onnx.export(module, (ramp("cpu"), torch.zeros(2, 5)), io.BytesIO(), dynamo=False)
