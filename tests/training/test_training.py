import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

from rcnn_ops import box_iou, models
from rcnn_ops.training import InputError, load_dataset, load_detector, make_recipe, read_image
from rcnn_ops.training.architectures import build_model
from rcnn_ops.training.batches import Stream
from rcnn_ops.training.checkpoint import Checkpoint
from rcnn_ops.training.loop import Runtime, fit
from rcnn_ops.training.machine import Team
from rcnn_ops.training.recipes import Schedule

from ..helpers import assert_identical, threads
from .samples import TINY, add_voc, shapes

ROOT = Path(__file__).parents[2]
SHORT = [*TINY, "--device", "cpu", "--epochs", "2"]


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return shapes(tmp_path_factory.mktemp("four"), 4)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """The data and the folder of a run that is long enough to learn."""
    from rcnn_ops.cli import main

    root = shapes(tmp_path_factory.mktemp("learned"), 24, 8)
    assert main(["train", str(root), "--out", str(root / "run"), *TINY, "--epochs", "4"]) == 0
    return root, root / "run"


def start(*arguments, **environment):
    """A command in a process of its own, with one thread."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stderr=subprocess.PIPE,
        text=True,
    )


def weights(folder):
    return Checkpoint.load(folder / "checkpoint.pt").model


def test_a_short_run_learns_to_find_shapes_it_has_not_seen(learned, cli):
    pytest.importorskip("pycocotools")
    data, run = learned
    figures = json.loads(cli("evaluate", run, data, "--split", "test", "--json").out)
    assert figures["images"] == 8
    assert min(figures["per_class"][name]["AP50"] for name in ("ball", "brick")) > 0.7
    table = cli("evaluate", run / "checkpoint.pt", data).out
    assert f"{figures['AP']:.3f}  {figures['AP50']:.3f}  {figures['AP75']:.3f}  (all)" in table


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [[], ["--amp"]])
def test_a_run_on_a_card_learns_and_its_model_finds_the_same_on_the_cpu(cli, tmp_path, precision):
    data, run = shapes(tmp_path, 24, 8), tmp_path / "run"
    cli("train", data, "--out", run, *TINY, "--epochs", 4, "--device", "cuda", *precision)
    on_card, on_cpu = load_detector(run, "cuda"), load_detector(run)
    overlaps = []
    for example in load_dataset(data, "test").examples:
        image = read_image(example.image)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = on_card.detect(image)["boxes"][:2]
        torch.testing.assert_close(found, on_cpu.detect(image)["boxes"][:2], rtol=0, atol=0.02)
        overlaps += box_iou(example.target()["boxes"], found).amax(1).tolist()
    assert statistics.median(overlaps) > 0.5


def test_torchvision_gives_the_same_detections_with_the_trained_weights(learned):
    data, run = learned
    backbone = detection.backbone_utils.BackboneWithFPN(
        torchvision.models.resnet18(),
        {f"layer{index + 1}": str(index) for index in range(4)},
        [64, 128, 256, 512],
        64,
    )
    theirs = detection.FasterRCNN(
        backbone,
        min_size=64,
        max_size=106,
        rpn_anchor_generator=detection.rpn.AnchorGenerator((16, 32, 64, 128, 256), (0.5, 1, 2)),
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_test=300,
        box_head=detection.faster_rcnn.TwoMLPHead(64 * 49, 512),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(512, 3),
    )
    theirs.load_state_dict(weights(run))
    image = read_image(data / "JPEGImages" / "shape30.png")
    actual = load_detector(run).detect(image)
    assert len(actual["boxes"]) >= 2
    with torch.no_grad():
        torch.testing.assert_close(actual, theirs.eval()([image])[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("preset", "depth"), [("default", 50), ("small", 18)])
def test_the_presets_are_the_library_s_models(preset, depth):
    with torch.device("meta"):
        settings = make_recipe(preset=preset, backbone_weights="none").settings
        ours = build_model("faster-rcnn", 3, settings)
        builder = getattr(models, f"fasterrcnn_resnet{depth}_fpn")
        states = ours.state_dict(), builder(num_classes=3, weights_backbone=None).state_dict()
    first, second = ({key: value.shape for key, value in state.items()} for state in states)
    assert first == second


def test_a_killed_run_resumes_to_the_same_weights(four, tmp_path, cli):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = ["train", four, *SHORT, "--checkpoint-every", "0"]
    with start("-m", "rcnn_ops.cli", *command, "--out", killed) as process:
        # Killed while it writes a checkpoint over an earlier one, if the polling catches that.
        while process.poll() is None and not (killed / "checkpoint.pt").exists():
            time.sleep(0.005)
        while process.poll() is None and not list(killed.glob("*.partial")):
            time.sleep(0.001)
        process.kill()
    assert "has not finished" in cli("detect", four, "--weights", killed, "--out", whole).err
    with threads(1):
        assert "resuming in epoch" in cli("train", four, *SHORT, "--out", killed).err
        cli("train", four, *SHORT, "--out", whole)
    assert_identical(weights(killed), weights(whole))
    assert not list(killed.glob("*.partial"))


def test_a_finished_run_is_left_alone_and_another_run_is_refused(learned, four, tmp_path, cli):
    data, run = learned
    before = (run / "checkpoint.pt").stat()
    same = ["--out", run, *TINY, "--epochs", "4"]
    moved = shutil.copytree(data, tmp_path / "moved", ignore=shutil.ignore_patterns("run"))
    assert "already finished" in cli("train", moved, *same).err
    assert "its seed is 0, not 1" in cli("train", data, *same, "--seed", 1, status=1).err
    assert "other images or annotations" in cli("train", four, *same, status=1).err
    with filelock.FileLock(run / ".lock"):
        assert "another run is training" in cli("train", data, *same, status=1).err
    assert (run / "checkpoint.pt").stat().st_mtime_ns == before.st_mtime_ns


def test_another_program_s_checkpoint_is_not_overwritten(four, tmp_path, cli):
    torch.save({"epoch": 3}, tmp_path / "checkpoint.pt")
    assert "is not a checkpoint" in cli("train", four, *SHORT, "--out", tmp_path, status=1).err
    assert torch.load(tmp_path / "checkpoint.pt") == {"epoch": 3}


def test_a_loss_that_is_not_finite_stops_the_run(four, tmp_path, cli):
    arguments = "train", four, *SHORT, "--out", tmp_path, "--lr", "1e30", "--batch-size", "1"
    assert "not finite in epoch 1" in cli(*arguments, status=1).err
    assert not (tmp_path / "checkpoint.pt").exists()


def test_data_without_boxes_is_refused_before_anything_is_written(tmp_path, cli):
    add_voc(tmp_path, "a.jpg", [])
    assert "no boxes" in cli("train", tmp_path, "--out", tmp_path / "run", status=1).err
    assert not (tmp_path / "run").exists()


def test_two_processes_under_torchrun_train_one_model(four, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    command = ["--module", "tests.training.rank", "train", four, *SHORT, "--out", tmp_path]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    process = start("-m", "torch.distributed.run", *launch, *command, **loopback)
    messages = process.communicate()[1]
    assert process.returncode == 0, messages
    assert (messages.count("on 2 x cpu"), messages.count("epoch 2/2")) == (1, 1)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert len(set(first["images"][:2] + second["images"][:2])) == 4
    assert_identical(first["weight"], second["weight"])
    assert_identical(first["weight"], weights(tmp_path)["rpn.head.cls_logits.weight"])


def test_mixed_precision_trains_float32_weights_from_half_activations(four, tmp_path, cli):
    seen = set()

    def watch(module, inputs, output):
        if isinstance(module, nn.Linear):
            seen.add(output.dtype)

    with nn.modules.module.register_module_forward_hook(watch):
        cli("train", four, *TINY, "--epochs", 1, "--batch-size", 4, "--amp", "--out", tmp_path)
    assert seen in ({torch.bfloat16}, {torch.float16})
    assert weights(tmp_path)["roi_heads.box_head.fc6.weight"].dtype == torch.float32


class Regression(nn.Linear):
    """A stand-in for a detector: learns to answer 1, at a loss too small for bare float16."""

    def forward(self, images, targets):
        colours = torch.stack(images).mean((2, 3))
        return {"loss": 1e-9 * (super().forward(colours).float() - 1).square().mean()}


def test_float16_scales_the_loss_and_workers_load_the_same_batches(four):
    stream = Stream(load_dataset(four).examples, Schedule(10, 2, 1e8, "sgd", weight_decay=0))
    results, states = [], []
    for workers in (0, 2):
        torch.manual_seed(0)
        model, runtime = Regression(3, 1), Runtime(torch.float16, workers)
        before = model([stream[0][0]], None)["loss"]
        fit(model, stream, Team(torch.device("cpu")), runtime, {}, states.append)
        results.append(model.state_dict())
    assert model([stream[0][0]], None)["loss"] < before / 4
    assert [state["seen"] for state in states[:9]] == list(range(4, 40, 4))
    assert states[0]["scaler"]["scale"] > 1
    assert_identical(*results)


@pytest.mark.parametrize("suffix", ["pth", "safetensors"])
def test_a_backbone_from_a_file_keeps_its_frozen_layers(four, tmp_path, cli, suffix):
    state = torchvision.models.resnet18(num_classes=2).state_dict()
    save = torch.save if suffix == "pth" else pytest.importorskip("safetensors.torch").save_file
    save(state, file := tmp_path / f"resnet.{suffix}")
    options = "--backbone-weights", file, "--epochs", 1, "--out", tmp_path / "run"
    refused = cli("train", four, *TINY, *options, "--backbone", "resnet34", status=1)
    assert "do not fit resnet34" in refused.err
    cli("train", four, *TINY, *options)
    body = load_detector(tmp_path / "run").model.backbone.body
    assert isinstance(body.bn1, FrozenBatchNorm2d)
    assert torch.equal(body.layer1[0].conv1.weight, state["layer1.0.conv1.weight"])
    assert not torch.equal(body.layer2[0].conv1.weight, state["layer2.0.conv1.weight"])


def test_a_failed_backbone_download_says_what_to_do(four, tmp_path, cli, monkeypatch):
    def refuse(*args):
        raise ConnectionError("no network")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", refuse)
    message = cli("train", four, "--out", tmp_path, status=1).err
    assert "cannot download the ImageNet weights of resnet50 (no network)" in message
    assert "--backbone-weights FILE" in message


def test_options_that_make_no_sense_are_refused(four, cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", four, "--out", "unused", "--epochs", "0")
    assert "--epochs: must be at least 1, got 0" in capsys.readouterr().err
    assert "cuda:99" in cli("train", four, "--out", "unused", "--device", "cuda:99", status=1).err
    with pytest.raises(InputError, match="takes --backbone resnet18"):
        make_recipe(backbone="alexnet")
