"""Checks each op's answer, then times it beside torchvision and the other peers at hand."""

import argparse
import itertools
import json
import logging
import platform
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision

import rcnn_ops

from . import peers
from .calls import INTERFACES, interfaces
from .case import Case, Draw, Settings, families, known_ops
from .measure import Row, heading, measure
from .table import HEADER, format_row, is_short
from .timer import empty_call_seconds

INTERFACE_WEIGHTS = {"eager": 4, "patched": 1, "compiled": 1}  # compiling a cell takes seconds


class Cell(NamedTuple):
    case: Case
    interface: str
    budget: float  # seconds for timing each call
    seed: int | None = None  # in a sweep


def fixed_cells(arguments: argparse.Namespace, device: torch.device) -> Iterator[Cell]:
    settings = Settings(device, arguments.quick, arguments.seed)
    interface = arguments.interface or "eager"
    budget = 0.05 if arguments.quick or device.type == "cuda" else 0.3
    for family in families():
        if any(op.name in arguments.ops for op in family.OPS):
            for case in family.cases(settings):
                if case.op.name in arguments.ops and interface in interfaces(case):
                    yield Cell(case, interface, budget)


def swept_cells(arguments: argparse.Namespace) -> Iterator[Cell]:
    """A cell depends on its op and its seed alone, so `--sweep 1 --seed S` repeats it."""
    drawn = [(f.draw, op) for f in families() if hasattr(f, "draw") for op in f.OPS]
    for seed in range(arguments.seed, arguments.seed + arguments.sweep):
        for draw, op in [pair for pair in drawn if pair[1].name in arguments.ops]:
            choose = Draw(f"{op.name} {seed}")
            torch.manual_seed(seed)
            case = draw(op, choose)
            offered = interfaces(case)
            (interface,) = choose.choices(offered, [INTERFACE_WEIGHTS[name] for name in offered])
            interface = arguments.interface or interface
            torch.set_num_threads(arguments.threads or choose.choice([1, 2]))
            if interface in offered:
                yield Cell(case, interface, 0.03, seed)


def measured_rows(arguments: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    """An error ends its own row alone."""
    cells = swept_cells(arguments) if arguments.sweep else fixed_cells(arguments, device)
    for done, cell in enumerate(itertools.islice(cells, arguments.skip, None), arguments.skip + 1):
        try:
            row = measure(cell.case, device, cell.interface, arguments.peers, cell.budget)
        except Exception as error:
            row = {**heading(cell.case, cell.interface), "error": repr(error)}
        yield row if cell.seed is None else {**row, "seed": cell.seed}
        if "error" in row and has_faulted(device):
            command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], f"--skip={done}"]
            rest = subprocess.run([*command, "--json"], capture_output=True, check=False)
            yield from json.loads(rest.stdout)["rows"]
            return


def has_faulted(device: torch.device) -> bool:
    """After an illegal address, every CUDA call of this process fails."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return True
    return False


def parse_arguments() -> argparse.Namespace:
    known = list(known_ops())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help=f"only these: {', '.join(known)}")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if it can be used)")
    add("--quick", action="store_true", help="the main rows, in under a minute")
    add("--sweep", type=int, metavar="N", help="N cells of random shape for each op")
    add("--interface", choices=INTERFACES, help="how ours is called (default: eager; a sweep: any)")
    add("--peers", nargs="*", choices=peers.NAMES, help="default: all at hand; --quick: none")
    add("--each-peer", action="store_true", help="print every peer's time and agreement")
    add("--json", action="store_true", help="print one JSON object, not a table")
    add("--threads", type=int, help="CPU threads (default: torch's; a sweep: 1 or 2)")
    add("--seed", type=int, default=0, help="draws other inputs")
    add("--skip", type=int, default=0, metavar="N", help="go on after the first N rows")
    arguments = parser.parse_args()
    if unknown := [op for op in arguments.ops if op not in known]:
        parser.error(f"unknown op {unknown[0]}; choose from {', '.join(known)}")
    arguments.ops = arguments.ops or known
    cards = torch.cuda.device_count() if rcnn_ops.build_info()["cuda_loaded"] else 0
    devices = ["cpu", *["cuda"] * (cards > 0), *[f"cuda:{index}" for index in range(cards)]]
    arguments.device = arguments.device or ("cuda" if cards else "cpu")
    if arguments.device not in devices:
        parser.error(f"--device {arguments.device} is not usable here; choose from {devices}")
    for name, least in {"threads": 1, "sweep": 1, "skip": 0}.items():
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"--{name} must be at least {least}, got {value}")
    installed = peers.installed()
    if arguments.peers is None:
        arguments.peers = [] if arguments.quick else installed
    if missing := [name for name in arguments.peers if name not in installed]:
        parser.error(f'{missing[0]} is not installed; `pip install -e ".[peers]"` adds it')
    return arguments


def processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def main() -> int:
    arguments = parse_arguments()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.allow_tf32 = False  # TF32 rounds too coarsely to compare detections
    # Compiling torchvision's losses breaks their graphs, which torch reports at length.
    torch._logging.set_logs(dynamo=logging.ERROR)
    warnings.filterwarnings("ignore", "Error detected in IndexPutBackward0")
    device = torch.device(arguments.device)
    if device.index is not None:
        torch.cuda.set_device(device)  # events and graphs belong to the current card
    setup = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processor": processor(),
        "threads": torch.get_num_threads(),
        "isa": rcnn_ops.build_info()["isa"],
        "torch": torch.__version__,
        "torchvision": torchvision.__version__,
        **peers.versions(arguments.peers),
        "empty_call_us": round(empty_call_seconds(device) * 1e6, 1),
    }
    table = sys.stderr if arguments.json else sys.stdout
    print(", ".join(f"{key} {value}" for key, value in setup.items()), HEADER, sep="\n", file=table)
    rows = []
    try:
        for row in measured_rows(arguments, device):
            rows.append(row)
            print(format_row(row, arguments.each_peer), file=table, flush=True)
    finally:  # a run that is cut short keeps the rows that it has
        if arguments.json:
            print(json.dumps({**setup, "rows": rows}, indent=1))
    if short := sorted(filter(is_short, rows), key=lambda row: row["peer_ratio"]):
        print(f"\n{len(short)} of {len(rows)} rows lead the fastest peer by too little", file=table)
        print(*map(format_row, short if arguments.sweep else []), sep="\n", file=table)
    return any("error" in row for row in rows)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
