"""The control flow of tools/gpu_check.sh, with mocks for python and compute-sanitizer."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "tools/gpu_check.sh"
TOOLS = ["awk", "cat", "cut", "dirname", "grep", "head", "mkdir", "mktemp", "realpath", "rm"]
TOOLS += ["sleep", "sort", "tail", "timeout", "wc", "paste"]
FILES = ["tests/test_faster_rcnn.py", "tests/test_boxes.py", "tests/test_nms.py"]
OPTIONAL = ["cv2", "huggingface_hub", "onnx", "onnxruntime", "onnxscript", "pycocotools"]
OPTIONAL += ["safetensors", "shapely", "sklearn"]
SANITIZERS = ["memcheck", "racecheck", "initcheck"]
PASSED = "echo '7 passed, 2 skipped in 1.00s'"
SKIPPED = "echo '9 skipped in 1.00s'"

# Each step runs the shell code in the variable of its name.
PYTHON = """#!/bin/bash
case "$*" in
  *get_device_name*) eval "${card-echo A card}" ;;
  "setup.py build_ext --inplace") eval "${build-}" ;;
  *cuda_loaded*) eval "${loaded-}" ;;
  *"--collect-only -m cuda") printf '%s::test[cuda]\\n' $files $files; eval "${collect-}" ;;
  *"-m cuda tests/"*) file=${*: -1}; eval "$tests" ;;
  *"-m cuda and sanitize") [ "$PYTORCH_NO_CUDA_MEMORY_CACHING" = 1 ] && eval "$subset" ;;
  "-m benchmarks --device cuda --json --peers torch.compile") eval "${benchmarks-echo '{}'}" ;;
  *) exit 3 ;;
esac
"""
SANITIZER = """#!/bin/bash
eval "${!2-}"
while [ "$1" != python ]; do shift; done
"$@" || exit
echo '========= ERROR SUMMARY: 0 errors'
"""
COLLECT_WITHOUT = """
import sys
from importlib.machinery import PathFinder
import pytest
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in sys.argv else find(name, *rest)
sys.exit(pytest.main(["--collect-only", "-q", "-m", "cuda"]))
"""


@pytest.fixture
def check(tmp_path):
    """Gives the exit status and each step's line of the summary."""

    def check(has_sanitizer=True, **steps):
        folder = tmp_path / "bin"
        folder.mkdir()
        for tool in TOOLS:
            (folder / tool).symlink_to(shutil.which(tool))
        mocks = {"python": PYTHON, "nproc": "#!/bin/bash\necho 2"}
        mocks |= {"compute-sanitizer": SANITIZER} if has_sanitizer else {}
        for name, text in mocks.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        environment = {"PATH": str(folder), "tests": PASSED, "subset": PASSED}
        environment |= {"files": " ".join(FILES), **steps}
        result = subprocess.run(
            [SCRIPT, "the logs"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        summary = (tmp_path / "the logs/summary.txt").read_text()
        assert result.stdout.startswith(summary) and not result.stderr
        return result.returncode, dict(line.split(maxsplit=1) for line in summary.splitlines())

    return check


def failed(summary):
    return {step for step, line in summary.items() if "FAILED" in line} - {"result"}


def test_a_clean_run_passes_and_leaves_eight_files(check, tmp_path):
    status, summary = check()
    assert status == 0
    for step in ["build", "tests", *SANITIZERS, "benchmarks", "result"]:
        assert summary[step].startswith("passed")
    assert len(list((tmp_path / "the logs").iterdir())) == 8
    assert (tmp_path / "the logs/benchmarks.json").read_text() == "{}\n"


@pytest.mark.parametrize(
    ("step", "line"), [("card", "card"), ("build", "build"), ("loaded", "build")]
)
def test_nothing_runs_without_a_card_and_a_cuda_build(check, step, line):
    status, summary = check(**{step: "exit 1"})
    assert (status, failed(summary)) == (1, {line})
    assert "tests" not in summary and "benchmarks" not in summary


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ({"tests": "echo '1 failed, 6 passed in 1.00s'; exit 1"}, {"tests", *FILES}),
        ({"collect": "exit 2"}, {"tests"}),
        ({"tests": SKIPPED}, {"tests"}),
        ({"tests": f"{PASSED}; exit 124"}, {"tests", *FILES}),
        ({"subset": SKIPPED}, set(SANITIZERS)),
        ({"memcheck": "echo '========= ERROR SUMMARY: 3 errors'; exit 99"}, {"memcheck"}),
        ({"racecheck": "echo '========= RACECHECK SUMMARY: 1 hazard displayed'"}, {"racecheck"}),
        ({"initcheck": "exit 0"}, {"initcheck"}),
        ({"benchmarks": "exit 1"}, {"benchmarks"}),
    ],
)
def test_a_failed_or_empty_check_fails_the_run_and_the_others_go_on(check, steps, expected):
    status, summary = check(**steps)
    assert (status, failed(summary)) == (1, expected)
    assert {"tests", *SANITIZERS, "benchmarks"} < set(summary)


def test_each_file_has_its_own_process_with_core_ops_first_and_models_last(check, tmp_path):
    order = tmp_path / "order"
    status, summary = check(tests=f"echo $file >>{order}; [[ $file != *nms* ]] && {PASSED}")
    assert order.read_text().split() == FILES[::-1]
    assert (status, failed(summary)) == (1, {"tests", "tests/test_nms.py"})
    assert summary["tests"].endswith("14 passed, 0 failed, 4 skipped")


def test_the_summary_names_the_packages_whose_tests_were_skipped(check):
    skip = "echo \"SKIPPED [1] a.py:9: could not import '{0}': No module named '{0}'\"".format
    status, summary = check(collect=skip("onnx"), tests=f"{skip('shapely')}; {PASSED}")
    assert (status, summary["skipped"]) == (0, "the tests that need onnx shapely")


def test_the_cuda_tests_are_collected_without_any_optional_package():
    def collected(*hidden):
        command = [sys.executable, "-c", COLLECT_WITHOUT, *hidden]
        result = subprocess.run(command, cwd=SCRIPT.parents[1], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        return {line for line in result.stdout.splitlines() if "::" in line}

    assert collected(*OPTIONAL) == collected() != set()


def test_a_step_that_hangs_is_stopped(check):
    status, summary = check(card="sleep 600", RCNN_OPS_GPU_SECONDS="1")
    assert (status, failed(summary)) == (1, {"card"})


@pytest.mark.parametrize("has_sanitizer", [False, True])
def test_a_missing_or_refusing_sanitizer_is_named_and_fails_nothing(check, has_sanitizer):
    refusal = "echo '========= Error: Device not supported.'; exit 99"
    status, summary = check(has_sanitizer, **dict.fromkeys(SANITIZERS, refusal))
    assert status == 0
    assert all(summary[tool].startswith("not run") for tool in SANITIZERS)
    assert summary["benchmarks"].startswith("passed")
