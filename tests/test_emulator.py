"""The emulator catches each fault planted in emulator/planted.cu, and passes it once corrected."""

import concurrent.futures
import re
import subprocess
import sys

import pytest
import torch

import rcnn_ops
from tests.emulator import installed
from tests.emulator.build import ROOT
from tests.helpers import assert_identical

pytestmark = pytest.mark.emulated

VALUES = torch.arange(64, dtype=torch.int32)
POISON = 0x7FF97FF9
KB = 1024

FAULTS = {
    "read_before_syncthreads": "race in shared memory: .* no __syncthreads",
    "overwrite_before_syncthreads": "race in shared memory: .* no __syncthreads",
    "atomic_before_syncthreads": "race in shared memory: .* no __syncthreads",
    "read_before_syncwarp": "race in shared memory: .* no __syncwarp",
    "syncwarp_of_half_a_warp": "race in shared memory: .* no __syncwarp",
    "write_past_output": "out-of-bounds write of 4 bytes at offset 256 of the nearest tensor",
    "read_before_input": "out-of-bounds read of 4 bytes at offset -4 of the nearest tensor",
    "write_to_input": "write to an input tensor",
    "write_past_static_shared": "out-of-bounds write .* offset 256 of a __shared__ variable",
    "write_past_dynamic_shared": "out-of-bounds write .* offset 256 of dynamic shared memory",
    "write_past_local_array": r"out-of-bounds index 2 into a 'int \[2\]'",
    "memset_past_output": "out-of-bounds write of 260 bytes",
    "misaligned_load": "misaligned access to a .*Pack",
    "misaligned_store": "misaligned access to a .*int2",
    "divergent_barrier": r"divergent barrier: threads wait at lines \d+ and \d+",
    "lane_skips_shuffle": "deadlock: .* of warp 0 .* mask 0xffffffff",
    "mask_without_caller": "mask 0x7fffffff leaves out the calling lane",
    "different_warp_ops": r"in different \*_sync calls",
    "host_reads_device_memory": "host code touches device memory",
    "kernel_reads_host_memory": "a host pointer",
}


@pytest.fixture
def run(emulator):
    def run(kernel, values=VALUES, faulty=False, grid=(1,), block=(64,), shared=256, opt_in=0):
        grid, block = [*grid, 1, 1][:3], [*block, 1, 1][:3]
        return emulator.call("planted", values, kernel, faulty, grid, block, shared, opt_in)

    return run


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_planted_fault_is_named_and_the_corrected_kernel_passes(emulator, run, kernel):
    for seed in range(3):
        emulator.seed(seed)
        with pytest.raises(RuntimeError, match=f"CUDA emulator: .*{FAULTS[kernel]}"):
            run(kernel, faulty=True)
        assert_identical(run(kernel), VALUES.flip(0))


def test_a_fault_names_its_line_and_thread(run):
    with pytest.raises(RuntimeError, match=r"thread \(63, 0, 0\) of block \(0, 0, 0\)") as caught:
        run("write_past_output", faulty=True)
    number = int(re.search(r"planted\.cu:(\d+)", str(caught.value))[1])
    lines = (ROOT / "tests/emulator/planted.cu").read_text().splitlines()
    assert "p.output[threadIdx.x + p.faulty]" in lines[number - 1]


def test_a_missing_barrier_on_global_memory_changes_the_result(emulator, run):
    for seed in range(20):
        emulator.seed(seed)
        assert not run("global_read_before_syncthreads", faulty=True).equal(VALUES.flip(0))
        assert run("global_read_before_syncthreads").equal(VALUES.flip(0))


@pytest.mark.parametrize(
    ("kernel", "refused", "accepted", "message"),
    [
        ("nothing", {"block": (1025,)}, {"block": (1024,)}, "1 to 1024 threads"),
        ("nothing", {"block": (32, 33)}, {"block": (32, 32)}, "1 to 1024 threads"),
        ("nothing", {"block": (1, 1, 65)}, {"block": (1, 1, 64)}, "64 along z"),
        ("nothing", {"block": (0,)}, {"block": (1,)}, "1 to 1024 threads"),
        ("nothing", {"grid": (1, 0)}, {"grid": (1, 1)}, "grid is empty"),
        ("nothing", {"grid": (2**31,)}, {"grid": (65536,), "block": (1,)}, "grid must be"),
        ("nothing", {"grid": (1, 65536)}, {"grid": (1, 65535), "block": (1,)}, "grid must be"),
        ("nothing", {"grid": (1, 1, 65536)}, {"grid": (1, 1, 65535), "block": (1,)}, "grid must"),
        ("bounded", {"block": (97,)}, {"block": (96,)}, "__launch_bounds__ of 96"),
        ("nothing", {"shared": 48 * KB + 1}, {"shared": 48 * KB}, "needs an opt-in"),
        ("large_static_shared", {"shared": 8 * KB + 1}, {"shared": 8 * KB}, "needs an opt-in"),
        (
            "opted_in",
            {"shared": 64 * KB + 1, "opt_in": 64 * KB},
            {"shared": 64 * KB, "opt_in": 64 * KB},
            "over the opt-in",
        ),
        ("opted_in", {"opt_in": 227 * KB + 1}, {"opt_in": 227 * KB}, "more than the card's"),
        ("mask_without_caller", {"block": (48,)}, {"block": (64,)}, "names an absent lane"),
    ],
)
def test_a_launch_just_past_a_cards_limit_is_refused(
    emulator, run, kernel, refused, accepted, message
):
    with pytest.raises(RuntimeError, match=message):
        run(kernel, **refused)
    assert emulator.counts(lambda: run(kernel, **accepted)).launches == 1


def test_outputs_scratch_and_each_blocks_shared_memory_start_poisoned(run):
    outputs = [
        run("nothing"),
        run("read_fresh_scratch"),
        run("read_fresh_shared", grid=(32,), block=(1,)),
    ]
    for output in outputs:
        assert (output == POISON).all()
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert outputs[0].view(dtype).isnan().all()


def test_the_seed_fixes_a_shuffled_order_of_blocks_and_lanes(emulator, run):
    def order(seed):
        emulator.seed(seed)
        return run("run_in_order", VALUES.new_zeros(1 + 12 * 64), grid=(12,))[1:]

    assert order(1).equal(order(1))
    assert order(1).sort().values.tolist() == list(range(12 * 64))
    assert len({tuple((order(seed)[::64] // 64).tolist()) for seed in range(5)}) > 2
    assert len({tuple((order(seed)[:64] % 64).tolist()) for seed in range(5)}) == 5


@pytest.mark.parametrize("returned", [[], [0, 3, 17, *range(40, 64)]])
def test_warp_intrinsics_follow_cuda_and_pass_over_threads_that_returned(run, returned):
    values = torch.randint(100, (10, 64), dtype=torch.int32)
    values[0, returned] = -1
    results = run("warp_intrinsics", values).long() % 2**32
    values = values[0].tolist()
    running = [t for t in range(64) if t not in returned]
    for t in running:
        warp = [other for other in running if other // 32 == t // 32]
        sources = [t // 8 * 8 + 3, t - 2 * (t % 16 >= 2), t + 2 * (t % 16 < 14), t ^ 5]
        assert results[:, t].tolist() == [
            *[values[source] if source in warp else POISON for source in sources],
            sum(1 << other % 32 for other in warp if values[other] % 2),
            sum(1 << other % 32 for other in warp if values[other] % 3 == values[t] % 3),
            sum(values[other] for other in warp),
            -max(values[other] for other in warp) % 2**32,
            1,
            sum(values[other] % 2 for other in running),
        ]


def test_launches_memsets_and_syncs_are_counted(emulator, run):
    assert emulator.counts(lambda: [run("nothing"), run("memset_past_output")]) == (2, 1, 0)
    assert emulator.counts(lambda: run("host_reads_device_memory")) == (1, 0, 1)


def test_kernels_run_from_any_host_thread(run):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for output in pool.map(run, ["read_before_syncthreads"] * 30):
            assert_identical(output, VALUES.flip(0))


def test_the_cpu_kernels_come_back_afterwards():
    def encode():
        rcnn_ops.encode_boxes(torch.rand(3, 4), torch.rand(3, 4))

    with installed() as emulator:
        assert emulator.counts(encode).launches == 1
    assert emulator.counts(encode).launches == 0


def test_installing_warns_of_nothing():
    """In a new process, since torch warns of an override only once."""
    script = "from tests.emulator import installed\nwith installed(): pass"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "Overriding" not in result.stderr
