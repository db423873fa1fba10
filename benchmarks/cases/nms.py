from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torchvision
from torch import Tensor
from torchvision.ops.boxes import _batched_nms_coordinate_trick, _batched_nms_vanilla

import rcnn_ops

from .. import workloads
from ..case import Case, Draw, Function, Op, Settings
from ..scenes import SCENES

THRESHOLD = 0.5


def exact_nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, threshold: float) -> Tensor:
    """torchvision's `nms` on each class, with the threshold rounded as ours is.

    Its `batched_nms` can miss this answer, since it shifts coordinates.
    """
    threshold, scores = torch.tensor(threshold, dtype=boxes.dtype).item(), scores.to(boxes.dtype)
    classes, order = (torch.zeros_like(scores) if idxs is None else idxs).sort(stable=True)
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for members in order.split(classes.unique_consecutive(return_counts=True)[1].tolist()):
        kept[members[torchvision.ops.nms(boxes[members], scores[members], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[kept[order]]


def _loop(
    nms: Function,
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    cap: int,
    idxs: Tensor,
    score_threshold: float | None = None,
) -> list[Tensor]:
    """`padded_nms`'s job, done by a batched NMS of one image at a time."""

    def kept(boxes: Tensor, scores: Tensor, idxs: Tensor) -> Tensor:
        if score_threshold is None:
            return nms(boxes, scores, idxs, threshold)[:cap]
        (passing,) = torch.where(scores > score_threshold)
        return passing[nms(boxes[passing], scores[passing], idxs[passing], threshold)[:cap]]

    return [kept(*image) for image in zip(boxes, scores, idxs, strict=True)]


def _exact_padded(
    boxes: Tensor, scores: Tensor, threshold: float, cap: int, idxs: Tensor, *options: float
) -> tuple[Tensor, Tensor]:
    kept = _loop(exact_nms, boxes, scores, threshold, cap, idxs, *options)
    rows = [torch.nn.functional.pad(row, (0, cap - len(row)), value=-1) for row in kept]
    return torch.stack(rows), idxs.new_tensor([len(row) for row in kept])


NMS = Op(
    "nms",
    rcnn_ops.nms,
    torchvision.ops.nms,
    expected=lambda boxes, scores, threshold: exact_nms(boxes, scores, None, threshold),
    kept=len,
    patched=True,
    syncs=True,
)
BATCHED = Op(
    "batched_nms",
    rcnn_ops.batched_nms,
    torchvision.ops.batched_nms,
    expected=exact_nms,
    rivals={"torchvision by class": _batched_nms_vanilla},
    kept=len,
    patched=True,
    syncs=True,
)
# On the CPU torchvision shifts coordinates wherever that is the faster of its two paths.
BOTH_PATHS = {**BATCHED.rivals, "torchvision shifted": _batched_nms_coordinate_trick}
PADDED = Op(
    "padded_nms",
    rcnn_ops.padded_nms,
    partial(_loop, torchvision.ops.batched_nms),
    expected=_exact_padded,
    kept=lambda answer: int(answer[1].sum()),
)
OPS = NMS, BATCHED, PADDED


def _classes(shape: tuple[int, ...], classes: int, seed: int) -> Tensor:
    return torch.randint(classes, shape, generator=workloads.generator(seed))


def _batch(images: int, count: int, scene: str, seed: int) -> tuple[Tensor, Tensor]:
    seeds = range(seed, seed + images)
    boxes = torch.stack([SCENES[scene](count, one) for one in seeds])
    return boxes, torch.stack([workloads.scores(count, one) for one in seeds])


def _survey(tiles: int, seed: int) -> Case:
    """Images of 1,000 boxes side by side. torchvision would take minutes on them all at once."""
    boxes, scores = _batch(tiles, 1000, "clustered", seed)
    tile = torch.arange(tiles)
    corners = torch.stack([tile % 32, tile // 32], 1) * 2048.0
    boxes, idxs = (
        (boxes + corners.repeat(1, 2)[:, None]).flatten(0, 1),
        tile.repeat_interleave(1000),
    )

    def expected(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        return exact_nms(boxes, scores, idxs.to(boxes.device), threshold)

    op = replace(NMS, torchvision=None, expected=expected, patched=False)
    return Case(op, f"{len(boxes)} at constant density", (boxes, scores.flatten(), THRESHOLD))


def _capped(uncapped: Case, cap: int) -> Case:
    op = replace(
        NMS,
        ours=partial(rcnn_ops.nms, max_output=cap),
        torchvision=lambda *args: torchvision.ops.nms(*args)[:cap],
        expected=lambda boxes, scores, threshold: exact_nms(boxes, scores, None, threshold)[:cap],
        patched=False,
    )
    return Case(op, f"{uncapped.label}, cap {cap}", uncapped.args)


def cases(settings: Settings) -> Iterator[Case]:
    seed, quick = settings.seed, settings.quick
    for count, goal in [(100, 5), (1000, 15), (5000, 60), (30000, 200)]:
        for scene in ("clustered", "sparse", "all overlapping"):
            if not quick or scene == "clustered" or count == 5000:
                args = SCENES[scene](count, seed), workloads.scores(count, seed), THRESHOLD
                # With one box kept torchvision is linear too, and both mostly sort.
                wanted = None if scene == "all overlapping" else goal
                yield Case(NMS, f"{count} {scene}", args, wanted)
    for photo in workloads.real_detections("faces")[: 0 if quick else 1]:
        args = photo["boxes"], photo["scores"], THRESHOLD
        yield Case(NMS, f"{len(args[0])} real faces", args)
    if not quick:
        crowd = workloads.clustered_boxes(30000, seed, objects=60), workloads.scores(30000, seed)
        yield (uncapped := Case(NMS, "30000 on 60 objects", (*crowd, THRESHOLD)))
        yield _capped(uncapped, 1000)  # which is not reached
    for tiles in () if quick else (100, 1000):
        yield _survey(tiles, seed)

    batched = replace(BATCHED, rivals=BOTH_PATHS) if settings.device.type == "cuda" else BATCHED
    for count, classes in [(5000, 5), (10000, 80)]:
        for scene in ["clustered"] if quick else ["clustered", "sparse"]:
            inputs = SCENES[scene](count, seed), workloads.scores(count, seed)
            label, idxs = f"{count} {scene} x {classes} classes", _classes((count,), classes, seed)
            yield Case(batched, label, (*inputs, idxs, THRESHOLD), 25)
    for photo in workloads.real_detections("coco")[:1]:
        labelled = photo["boxes"], photo["scores"], photo["labels"], THRESHOLD
        yield Case(batched, f"{len(labelled[0])} real COCO", labelled)

    padded = *_batch(16, 8400, "clustered", seed), THRESHOLD, 300, _classes((16, 8400), 80, seed)
    yield Case(PADDED, "16 x 8400 boxes x 80 classes, cap 300", padded, 30)
    if not quick:
        boxes, scores = _batch(1, 90000, "clustered", seed)
        filtered = boxes, scores, THRESHOLD, 100, _classes((1, 90000), 90, seed), 0.99
        yield Case(PADDED, "1 x 90000 boxes x 90 classes, 1% pass, cap 100", filtered)


def draw(op: Op, choose: Draw) -> Case:
    scene, seed, dtype = choose.choice(list(SCENES)), choose.tensor_seed(), choose.dtype()
    threshold, classes = choose.randrange(20) / 20, choose.size(1, 1200)
    images = choose.size(1, 64) if op is PADDED else 1
    count = choose.size(1, 20_000 // images)
    boxes, scores = _batch(images, count, scene, seed)
    if scene == "chain":  # each box's fate then hangs on the one before
        scores = scores.sort(descending=True).values
    boxes, scores = boxes.to(dtype).nan_to_num(), scores.to(dtype)
    idxs = _classes((images, count), classes, seed)
    label = f"{count} {scene} at {threshold}{workloads.name_of(dtype)}"
    if op is NMS:
        return Case(op, label, (boxes[0], scores[0], threshold))
    label += f", {classes} classes"
    if op is BATCHED:
        op = replace(op, rivals=BOTH_PATHS)
        return Case(op, label, (boxes[0], scores[0], idxs[0], threshold))
    cap = choose.size(1, 1000)
    return Case(op, f"{images} x {label}, cap {cap}", (boxes, scores, threshold, cap, idxs))
