"""NMS through the compilers and exporters, whose output length depends on the data."""

import pytest
import torch

from benchmarks import workloads
from rcnn_ops import batched_nms, nms, padded_nms

from .helpers import assert_identical


class Everything(torch.nn.Module):
    def forward(self, boxes, scores, idxs):
        chosen = scores[0] > 0.2
        return (
            nms(boxes[0], scores[0], 0.5),
            batched_nms(boxes[0][chosen], scores[0][chosen], idxs[0][chosen], 0.5),
            batched_nms(boxes[1], scores[1], idxs[1], 0.5, 20),
            *padded_nms(boxes, scores, 0.5, 7),
            *padded_nms(boxes, scores, 0.5, 90, idxs, 0.3),
        )


def inputs(count, top_score=1.0):
    boxes = workloads.clustered_boxes(2 * count, objects=5).view(2, count, 4) - 500
    scores = (torch.rand(2, count) * 50).round() / 50 * top_score
    return boxes, scores, torch.randint(-2, 2, (2, count)) * 2**40


def assert_follows_the_input(function):
    for args in inputs(60), inputs(1001), inputs(9, top_score=0.1):
        assert_identical(tuple(function(*args)), Everything()(*args))


DYNAMIC = [{1: torch.export.Dim.DYNAMIC}] * 3


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.jit.script(model),
        torch.fx.symbolic_trace,
        lambda model: torch.jit.trace(model, inputs(60)),
        lambda model: torch.export.export(model, inputs(60), dynamic_shapes=DYNAMIC).module(),
        lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
    ],
    ids=["script", "fx", "trace", "export", "compile"],
)
def test_a_captured_graph_gives_the_same_indices(convert):
    assert_follows_the_input(convert(Everything()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnxruntime_gives_the_same_indices(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    names, path = ["boxes", "scores", "idxs"], tmp_path / "nms.onnx"
    axes = {name: {1: "count"} for name in names}
    shapes = {"dynamic_shapes": DYNAMIC} if dynamo else {"dynamic_axes": axes}
    model = Everything().eval()
    torch.onnx.export(model, inputs(60), path, input_names=names, dynamo=dynamo, **shapes)
    session = onnxruntime.InferenceSession(path)

    def run(*args):
        feed = {name: tensor.numpy() for name, tensor in zip(names, args, strict=True)}
        return map(torch.from_numpy, session.run(None, feed))

    assert_follows_the_input(run)


def test_opcheck(device):
    boxes, scores, idxs = (tensor.to(device) for tensor in inputs(30))
    boxes.requires_grad_()
    for op, args in [
        (torch.ops.rcnn_ops.nms, (boxes[0].detach(), scores[0], idxs[0], 0.5, None)),
        (torch.ops.rcnn_ops.padded_nms, (boxes, scores, None, 0.5, 10, 0.1)),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
