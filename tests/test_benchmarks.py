"""The benchmarks check answers and count fairly. No test here depends on a time."""

import json
import sys
from dataclasses import replace

import pytest
import torch
import torchvision

import rcnn_ops
from benchmarks import __main__ as command
from benchmarks import measure as measuring
from benchmarks import peers, report, workloads
from benchmarks.answers import agreement
from benchmarks.case import Case, Draw, families, known_ops
from benchmarks.compare import compare
from benchmarks.memory import peak_bytes
from tests.helpers import assert_identical, threads

CPU = torch.device("cpu")
OPS = known_ops()
BOXES, SCORES = workloads.clustered_boxes(300).round(), workloads.scores(300)
CLASSES, MAPS = torch.arange(300) % 3, torch.rand(2, 3, 50, 84, generator=workloads.generator(0))
ROIS = torch.cat([CLASSES[:, None] % 2, workloads.sparse_boxes(300)], 1)
ARGS = {
    "nms": (BOXES, SCORES, 0.5),
    "batched_nms": (BOXES, SCORES, CLASSES, 0.5),
    "roi_align": (MAPS, ROIS, (3, 4), 1 / 16, 2, True),
    "roi_pool": (MAPS, ROIS, (3, 4), 1 / 16),
    "box_iou": (BOXES, BOXES[:7]),
}


def measure(case, interface="eager", device=CPU):
    return measuring.measure(case, device, interface, [], budget=0)


@pytest.fixture
def times(monkeypatch):
    """Puts given times, in microseconds, in place of the measured ones."""
    given = {}

    def median_seconds(calls, *rest):
        return {name: given.get(name, 1000) * 1e-6 for name in calls}

    monkeypatch.setattr(measuring, "median_seconds", median_seconds)
    return given


def test_a_wrong_answer_is_reported_and_not_timed():
    off_by_one = replace(OPS["nms"], ours=lambda *args: rcnn_ops.nms(*args)[:-1])
    row = measure(Case(off_by_one, "", ARGS["nms"]))
    assert "error" in row and "ours_ms" not in row


def test_a_wrong_gradient_is_reported():
    def doubled_gradient(a, b):
        iou = rcnn_ops.box_iou(a, b)
        return 2 * iou - iou.detach()

    case = Case(replace(OPS["box_iou"], ours=doubled_gradient), "", ARGS["box_iou"])
    assert "error" not in measure(case) and "error" in measure(replace(case, gradients=2))


def test_the_fastest_peer_is_the_fastest_with_the_same_answer(times, capsys):
    times.update(ours=10, torchvision=50, right=30, wrong=1)
    kernels = {"right": torchvision.ops.nms, "wrong": lambda *args: torch.arange(3)}
    row = compare("nms", *ARGS["nms"], **kernels)
    assert (row["fastest_peer"], row["peer_ratio"], row["ratio"]) == pytest.approx(("right", 3, 5))
    assert row["peers"]["wrong"]["agreement"] < 0.1 and "wrong" in capsys.readouterr().out


@pytest.mark.parametrize(("time", "fastest"), [(19, "torchvision"), (21, "onnxruntime")])
def test_under_20_microseconds_only_torch_peers_count(times, time, fastest):
    pytest.importorskip("onnxruntime")
    times.update(ours=10, torchvision=50, onnxruntime=time)
    row = measuring.measure(Case(OPS["nms"], "", ARGS["nms"]), CPU, "eager", ["onnxruntime"], 0)
    assert row["fastest_peer"] == fastest


@pytest.mark.parametrize("library", peers.PACKAGES)
def test_each_installed_peer_does_the_same_job(library):
    if library not in peers.installed():
        pytest.skip(f"{library} is not installed")
    shares = {}
    for name, args in ARGS.items():
        case = Case(OPS[name], "", args)
        for rival in peers.rivals(case, [library]):
            shares[name, rival.name] = agreement(case, rival.read(rival.run()), case.op.ours(*args))
    assert shares and min(shares.values()) > 0.98, shares
    assert sys.modules["openvino_telemetry"] is None


def test_a_patched_row_runs_our_kernel_and_leaves_torchvision_as_it_was():
    with torch.profiler.profile() as profile:
        row = measure(Case(replace(OPS["nms"], ours=None), "", ARGS["nms"]), "patched")
    names = {event.name for event in profile.events()}
    assert "error" not in row and {"rcnn_ops::nms", "torchvision::nms"} <= names
    assert not rcnn_ops.patch._originals


def test_the_peak_counts_memory_that_is_freed_before_the_call_returns():
    peak = peak_bytes(lambda: torch.ones(10_000_000).sum(), CPU)
    if peak is None:
        pytest.skip("this kernel has no high-water mark to restart")
    assert 38e6 < peak < 50e6


def test_a_cell_of_the_sweep_depends_on_its_seed_alone():
    (family,) = [family for family in families() if OPS["nms"] in family.OPS]
    first, again, other = (family.draw(OPS["nms"], Draw(seed)) for seed in "aab")
    assert first.label == again.label != other.label
    assert_identical(first.args, again.args)


@pytest.mark.parametrize("mode", ["--quick", "--sweep=2"])
def test_the_command_prints_json_that_the_report_reads(mode, monkeypatch, capsys, tmp_path):
    options = ["--json", "--device=cpu", "--interface=eager", "--peers"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", "decode_boxes", mode, *options])
    with threads(torch.get_num_threads()):
        assert command.main() == 0
    (tmp_path / "run.json").write_text(printed := capsys.readouterr().out)
    rows = json.loads(printed)["rows"]
    assert {row["op"] for row in rows} == {"decode_boxes"}
    for row in rows:
        assert row["ratio"] == pytest.approx(row["torchvision_ms"] / row["ours_ms"])
    monkeypatch.setattr(sys, "argv", ["report", str(tmp_path / "run.json")])
    report.main()
    assert "\n| `decode_boxes` | " in capsys.readouterr().out


@pytest.mark.parametrize("sticky", [False, True])
def test_an_error_in_one_row_loses_no_other(sticky, monkeypatch, capsys):
    """After a sticky error, the other rows come from a new process, which has no mocks."""
    labels = []

    def fails_second(case, *rest):
        labels.append(case.label)
        if len(labels) == 2 or (sticky and len(labels) > 2):
            raise RuntimeError("an illegal memory access")
        return measure(case)

    monkeypatch.setattr(command, "measure", fails_second)
    monkeypatch.setattr(command, "has_faulted", lambda device: sticky)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "batched_nms", "encode_boxes", "--quick"])
    sys.argv += ["--json", "--device=cpu"]
    assert command.main() == 1
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [index for index, row in enumerate(rows) if "ours_ms" not in row] == [1]
    assert "an illegal memory access" in rows[1]["error"] and rows[-1]["op"] == "encode_boxes"
    assert len({(row["op"], row["case"]) for row in rows}) == len(rows)


def test_the_chart_names_each_op(tmp_path):
    pytest.importorskip("matplotlib")
    rows = [measure(Case(OPS[name], "", ARGS[name])) for name in ("nms", "box_iou")]
    report.draw_chart(rows, "a <machine>", tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text()
    assert ">nms<" in chart and ">box_iou<" in chart and "a &lt;machine&gt;" in chart


@pytest.mark.cuda
@pytest.mark.parametrize("name", ARGS)
def test_on_a_card_ops_that_never_sync_are_also_replayed_from_a_graph(name):
    row = measure(Case(OPS[name], "", ARGS[name]), device=torch.device("cuda"))
    assert row["ours_ms"] > 0 and bool(row.get("ours_graph_ms")) != OPS[name].syncs


def test_every_public_op_has_rows_and_is_swept():
    functions = {name for name in rcnn_ops.__all__ if name.islower()}
    swept = {op.name for family in families() if hasattr(family, "draw") for op in family.OPS}
    assert functions - swept == {"build_info", "patch_torchvision", "unpatch_torchvision"}
