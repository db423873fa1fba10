import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torchvision import models as classifiers
from torchvision import ops
from torchvision.models import detection

from benchmarks import detectors
from benchmarks.detectors import assert_same_detections, calibrate, photos
from rcnn_ops import models
from tests.helpers import assert_identical, assert_near

BUILDERS = [
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
]
SMALL = {"min_size": 160, "max_size": 200, "rpn_post_nms_top_n_test": 60}


@pytest.fixture(autouse=True)
def full_precision_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def two_photos():
    """Of different shapes, so that both are padded."""
    first, second = photos(2)
    return [first, second[:, :, 100:450]]


def pair(builder, **kwargs):
    """Our model and torchvision's, with the same well-spread weights."""
    kwargs = {"weights_backbone": None, "num_classes": 7, **SMALL, **kwargs}
    theirs = calibrate(getattr(detection, builder)(**kwargs), two_photos())
    ours = getattr(models, builder)(**kwargs).eval()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def small_model(**kwargs):
    options = {"num_classes": 4, "fpn_channels": 16, "head_width": 32, **SMALL, **kwargs}
    model = models.fasterrcnn_resnet18_fpn(weights_backbone=None, **options)
    return calibrate(detectors.freeze_batch_norm(model), two_photos())


@torch.no_grad()
@pytest.mark.parametrize("builder", BUILDERS)
def test_builders_give_torchvisions_detections(builder):
    ours, theirs = pair(builder)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_detections(ours(two_photos()), theirs(two_photos()))


@torch.no_grad()
def test_every_backend_gives_torchvisions_detections(device):
    ours = small_model()
    expected = detectors.torchvision_resnet18_fpn(ours, **SMALL).eval()(two_photos())
    found = ours.to(device)([image.to(device) for image in two_photos()])
    assert_same_detections([{k: v.cpu() for k, v in image.items()} for image in found], expected)


@torch.no_grad()
def test_published_weights_load_and_detect_at_full_size(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    trained = detection.fasterrcnn_resnet50_fpn(weights_backbone=None, min_size=320)
    state = calibrate(detectors.freeze_batch_norm(trained), photos(1)).state_dict()
    # The published file predates the blocks around the FPN's and the RPN's convolutions.
    state = {
        re.sub(r"(_blocks\.\d)\.0|(head\.conv)\.0\.0", r"\1\2", k): v for k, v in state.items()
    }
    assert {"backbone.fpn.inner_blocks.0.bias", "rpn.head.conv.weight"} <= state.keys()
    weights = detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(state, tmp_path / "hub/checkpoints" / Path(weights.url).name)
    ours = models.fasterrcnn_resnet50_fpn(weights="DEFAULT").eval()
    theirs = detection.fasterrcnn_resnet50_fpn(weights=weights).eval()
    assert ours.backbone.body.bn1.eps == theirs.backbone.body.bn1.eps == 0
    assert_same_detections(ours(photos(1, seed=1)), theirs(photos(1, seed=1)))


@pytest.mark.parametrize("builder", BUILDERS[:3])
@pytest.mark.parametrize("stages", [None, 0, 5])
def test_the_same_layers_train_as_in_torchvision(builder, stages, monkeypatch):
    monkeypatch.setattr(classifiers.WeightsEnum, "get_state_dict", lambda *a, **k: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *a, **k: None)

    def trainable(package):
        with torch.device("meta"):
            model = getattr(package, builder)(weights="DEFAULT", trainable_backbone_layers=stages)
        return {name: p.requires_grad for name, p in model.named_parameters()}

    assert trainable(models) == trainable(detection)


@torch.no_grad()
def test_torchvisions_own_parts_can_be_passed_in():
    backbone = classifiers.mobilenet_v2().features[:7]
    backbone.out_channels = 32
    parts = {
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(((24, 64),), ((0.5, 1.0, 2.0),)),
        "box_roi_pool": ops.MultiScaleRoIAlign(["0"], 5, 2),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(1024, 3),
        "fixed_size": (192, 128),
    }
    theirs = calibrate(detection.FasterRCNN(backbone, **parts), two_photos())
    ours = models.FasterRCNN(backbone, **parts).eval()
    ours.load_state_dict(theirs.state_dict())
    assert_same_detections(ours(two_photos()), theirs(two_photos()))


@pytest.mark.parametrize(
    ("builder", "objects"),
    [
        *[(builder, (5, 2)) for builder in BUILDERS[:3]],
        (BUILDERS[2], (0, 3)),
        (BUILDERS[2], (0, 0)),
    ],
)
def test_losses_and_gradients_are_torchvisions(builder, objects):
    # In float64, where no rounding flips a ReLU or a match, so that the bound can be tight.
    sizes = {"min_size": 64, "max_size": 96, "box_batch_size_per_image": 12}
    ours, theirs = (model.double().train() for model in pair(builder, **sizes))
    images = [image.double() for image in two_photos()]
    truth = [
        {key: target[key][:count] for key in ("boxes", "labels")}
        for target, count in zip(detectors.targets(images, 7), objects, strict=True)
    ]
    # torchvision's anchor labels are float32, and its objectness loss takes their dtype.
    loss_of = theirs.rpn.compute_loss
    theirs.rpn.compute_loss = lambda scores, deltas, labels, targets: loss_of(
        scores, deltas, [label.double() for label in labels], targets
    )
    with detectors.same_samples(ours, theirs):
        losses, expected = ours(images, truth), theirs(images, truth)
    assert list(losses) == list(expected)
    for name, loss in losses.items():
        assert_near(loss, expected[name], rtol=1e-7, atol=0)
    sum(losses.values()).backward()
    sum(expected.values()).backward()
    for name, parameter in ours.named_parameters():
        wanted = theirs.get_parameter(name).grad
        assert_near(parameter.grad, wanted, rtol=1e-6, atol=1e-9 + 1e-7 * wanted.abs().max().item())


def test_a_training_step_runs_on_every_backend_with_frozen_norms(device):
    ours = small_model(box_batch_size_per_image=16).train()
    theirs = detectors.torchvision_resnet18_fpn(ours, **SMALL).to(device)
    images = [image.to(device) for image in two_photos()]
    truth = detectors.targets(images, 4)
    with detectors.same_samples(ours.to(device), theirs):
        losses, expected = ours(images, truth), theirs(images, truth)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in ours.parameters())


def test_samples_are_balanced_and_vary():
    sampler = small_model().roi_heads.sampler
    labels = torch.tensor(
        [[3] * 300 + [0] * 600, [1] * 9 + [0] * 891, [2] * 9 + [0] * 9 + [-1] * 882]
    )
    image, index = sampler.draw(labels)
    drawn = [labels[i, index[image == i]] for i in range(3)]
    assert [[int((d > 0).sum()), int((d == 0).sum())] for d in drawn] == [
        [128, 384],
        [9, 503],
        [9, 9],
    ]
    assert len(set(zip(image.tolist(), index.tolist(), strict=True))) == len(index) == 1042
    assert not torch.equal(sampler.draw(labels)[1], index)


def host_reads(function):
    """How often `function` runs an op that makes a GPU wait for the host."""
    reads = []

    class Counter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names = "tolist", "item", "nonzero", "__bool__", "__int__", "__index__", "unique"
            reads.extend([func] * (func.__name__ in names))
            return func(*args, **kwargs or {})

    with Counter():
        function()
    return len(reads)


def test_a_training_step_syncs_no_more_for_more_images():
    model = small_model(box_batch_size_per_image=8).train()
    for images in photos(1), photos(3):
        truth = detectors.targets(images, 4)
        assert host_reads(lambda: model(images, truth)) == 3  # noqa: B023


def test_the_padded_core_never_reads_its_data():
    model = small_model()
    batch = [tensor.to("meta") for tensor in model.transform(two_photos())]
    outputs = model.padded().to("meta")(*batch)
    assert [list(output.shape) for output in outputs] == [[2, 100, 4], [2, 100], [2, 100], [2]]


@torch.no_grad()
def test_the_padded_core_needs_no_sync_in_the_kernels(emulator):
    model = small_model()
    batch = model.transform(two_photos())
    assert emulator.counts(lambda: model.padded()(*batch)).syncs == 0


@pytest.mark.cuda
@torch.no_grad()
def test_the_padded_core_replays_as_a_cuda_graph():
    model = small_model().cuda()
    core, (images, sizes) = model.padded(), model.transform([p.cuda() for p in photos(2)])
    expected = core(images.flip(0), sizes)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = core(images, sizes)
    images.copy_(images.flip(0))
    graph.replay()
    assert_identical(outputs, expected)


@torch.no_grad()
def test_folded_norms_follow_every_kind_of_weight_change():
    model = small_model()
    before = model(photos(1))
    model.backbone.body.layer1[0].conv1.weight.data.mul_(1.1)
    model.backbone.body.bn1.running_mean.data.add_(0.05)
    theirs = detectors.torchvision_resnet18_fpn(model, **SMALL).eval()
    after = model(photos(1))
    assert_same_detections(after, theirs(photos(1)))
    assert not torch.equal(after[0]["scores"][:5], before[0]["scores"][:5])


@torch.no_grad()
def test_hooks_inside_the_backbone_see_unfolded_values():
    model, seen = small_model(), []
    block = model.backbone.body.layer2[1]
    block.conv2.register_forward_hook(lambda conv, x, y: seen.append((x[0], y.clone())))
    model.backbone.body.layer4.register_forward_hook(lambda *args: seen.append(None))
    model(photos(1))
    assert len(seen) == 2
    assert_near(seen[0][1], F.conv2d(seen[0][0], block.conv2.weight, padding=1))


@torch.no_grad()
def test_models_pickle_and_copy():
    model = small_model()
    for twin in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert_identical(twin(photos(1)), model(photos(1)))


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_low_precision_keeps_boxes_in_float32(how):
    model, images = small_model(min_size=64, box_batch_size_per_image=8), photos(1)
    truth = detectors.targets(images, 4)
    if how == "bfloat16":
        model, images = model.bfloat16(), [images[0].bfloat16()]
    with torch.autocast("cpu", enabled=how == "autocast"):
        found = model(images)[0]
        loss = sum(model.train()(images, truth).values())
    loss.backward()
    assert found["boxes"].dtype == found["scores"].dtype == torch.float32
    assert len(found["boxes"]) > 0
    assert loss.isfinite()


@torch.no_grad()
@pytest.mark.parametrize("option", ["rpn_score_thresh", "box_score_thresh"])
def test_finding_nothing_gives_empty_results(option):
    found = small_model(**{option: 2.0})(photos(1))[0]
    assert [list(value.shape) for value in found.values()] == [[0, 4], [0], [0]]


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 40, 50), (3, 1, 1), (3, 2, 900)])
def test_grey_and_tiny_images_are_detected_on(shape):
    boxes = small_model()([torch.rand(shape)])[0]["boxes"]
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= torch.tensor([shape[2], shape[1]]) * 1.0001).all()


def target(box=(1.0, 1.0, 9.0, 9.0), label=1):
    return {"boxes": torch.tensor([box]), "labels": torch.tensor([label])}


@pytest.mark.parametrize(
    ("images", "truth", "error", "message"),
    [
        ([], [], ValueError, "at least one image"),
        ([torch.rand(9, 9)], [target()], ValueError, r"image 0 has shape \[9, 9\]"),
        ([torch.rand(9, 9, 3)], [target()], ValueError, "image 0 has 9 channels"),
        ([torch.ones(3, 9, 9).byte()], [target()], TypeError, "image 0 is torch.uint8"),
        ([torch.rand(3, 9, 9)], None, ValueError, "needs targets"),
        ([torch.rand(3, 9, 9)], [], ValueError, "1 images but 0 targets"),
        ([torch.rand(3, 9, 9)], [{}], ValueError, "'boxes' and 'labels'"),
        ([torch.rand(3, 9, 9)], [target((1.0, 2.0))], ValueError, r"got \[1, 2\] and \[1\]"),
        ([torch.rand(3, 9, 9)], [target((5, 1, 5, 9))], ValueError, r"\[5.0, 1.0, 5.0, 9.0\]"),
        ([torch.rand(3, 9, 9)], [target((0, 0, 5, torch.nan))], ValueError, "nan"),
        ([torch.rand(3, 9, 9)], [target(label=4)], ValueError, "label 4, but the model has 4"),
        ([torch.rand(3, 9, 9)], [target(label=1.0)], TypeError, "must be int64"),
    ],
)
def test_bad_input_is_named(images, truth, error, message):
    model = models.fasterrcnn_resnet18_fpn(weights_backbone=None, num_classes=4, min_size=64)
    with pytest.raises(error, match=message):
        model(images, truth)
