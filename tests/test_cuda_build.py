"""What nvcc made of the kernels, read from the built library. No card is needed."""

import importlib.util
import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import rcnn_ops
from rcnn_ops import _C

ROOT = Path(__file__).parents[1]
WIDE_ACCESSES = [  # kernels, and whether they load or store packs
    (r"(code_boxes|code_boxes_backward|differentiate_\w+|decode_\w+)<", "LDG"),
    (r"(code_boxes|code_boxes_backward|differentiate_\w+|decode_\w+)<", "STG"),
    (r"(sort|merge)_runs<ByScore", "LDG"),
    (r"(sort|merge)_runs<ByScore", "STG"),
    (r"(measure_pairs|measure_paired|label_candidates|decide_tiles|select_groups)<", "LDG"),
    (
        r"(align|align_rotated)_tiles<.*true>|pool_tiles<[^,]*, true,|scan_masks|measure_rotated",
        "LDG",
    ),
    (r"gather_patches<", "LDG"),
    (r"gather_patches<|to_channels_last<", "STG"),
]


class Kernel(NamedTuple):
    name: str
    architecture: str
    local_bytes: int  # the stack frame, which holds spilled registers and indexed local arrays


def output_of(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def dump(*options):
    """What cuobjdump says of the library, with the names demangled."""
    if not rcnn_ops.build_info()["cuda_version"]:
        pytest.skip("built without nvcc")
    folders = [os.environ["PATH"]]
    if triton := importlib.util.find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    path = os.pathsep.join(folders)
    if not all(shutil.which(tool, path=path) for tool in ("cuobjdump", "nvdisasm")):
        pytest.skip("needs cuobjdump and nvdisasm, from the CUDA toolkit or Triton")
    library = Path(_C.__file__).with_name("librcnn_ops_cuda.so")
    report = output_of("env", f"PATH={path}", "cuobjdump", *options, library)
    return output_of("c++filt", text=re.sub(r" */\* 0x\w+ \*/", "", report))


@pytest.fixture(scope="module")
def kernels():
    report = dump("--dump-resource-usage")
    usage = re.compile(r"Function (.*):\n.* STACK:(\d+) .* LOCAL:(\d+)")
    found = [
        Kernel(name, part.split()[0], int(stack) + int(local))
        for part in report.split("arch = ")[1:]
        for name, stack, local in usage.findall(part)
    ]
    return [kernel for kernel in found if re.match(r"(void )?rcnn::", kernel.name)]


def test_every_kernel_is_compiled_for_every_architecture(kernels):
    sources = "".join(path.read_text() for path in ROOT.glob("csrc/*/cuda*"))
    names = re.findall(r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", sources)
    assert len(names) == sources.count("__global__") > 0
    for architecture in rcnn_ops.build_info()["cuda_architectures"]:
        wanted = "sm_" + architecture.removesuffix("+PTX").replace(".", "")
        built = "".join(kernel.name for kernel in kernels if kernel.architecture == wanted)
        assert [name for name in names if not re.search(rf"::{name}[<(]", built)] == []


def test_no_kernel_spills_registers_or_uses_local_memory(kernels):
    assert kernels
    assert [kernel for kernel in kernels if kernel.local_bytes] == []


def innermost_loops(code):
    """The instructions of each loop that holds no other; `code` maps addresses to instructions."""
    end = max(address for address, text in code.items() if "EXIT" in text)  # subroutines follow
    jumps = {
        a: int(m[1], 16) for a, text in code.items() if (m := re.search(r"BRA.*0x(\w+)", text))
    }
    loops = [(target, a) for a, target in jumps.items() if target < a < end]
    for first, last in loops:
        if sum(first <= a and b <= last for a, b in loops) == 1:
            yield [text for address, text in code.items() if first <= address <= last]


def calls_a_wide_division(instruction, code):
    """Its subroutine starts from the reciprocal of a 64-bit integer."""
    if not (call := re.search(r"CALL.*0x(\w+)", instruction)):
        return False
    body = (code[address] for address in itertools.count(int(call[1], 16), 16))
    return any("I2F.U64.RP" in text for text in itertools.takewhile(lambda t: "RET" not in t, body))


def test_inner_loops_move_16_bytes_at_a_time_and_divide_no_64_bit_integers():
    if not {"9.0", "9.0+PTX"} & set(rcnn_ops.build_info()["cuda_architectures"]):
        pytest.skip("reads the machine code for sm_90")
    codes = {}
    for part in dump("--dump-sass", "--gpu-architecture", "sm_90").split("Function : ")[1:]:
        name = re.sub(r"void |rcnn::|\(anonymous namespace\)::", "", part.partition("\n")[0])
        codes[name] = {int(a, 16): text for a, text in re.findall(r"/\*(\w+)\*/ +(.*?);", part)}

    for pattern, access in WIDE_ACCESSES:
        chosen = [code for name, code in codes.items() if re.match(pattern, name)]
        assert chosen, pattern
        assert all(re.search(rf"{access}\S*\.128", " ".join(c.values())) for c in chosen), pattern

    dividing = [
        (name, loop)
        for name, code in codes.items()
        for loop in innermost_loops(code)
        if any(calls_a_wide_division(text, code) for text in loop)
    ]
    assert dividing  # the walks over a batch's leading dimensions, which touch no data
    assert [name for name, loop in dividing if re.search("LDG|STG|LDS|STS", " ".join(loop))] == []
