"""One row of results: the answers checked, then the times, the floor and the peak memory."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from . import peers
from .answers import AGREEING, agreement, check
from .calls import Calls
from .case import Case
from .memory import peak_bytes, total_bytes
from .timer import Call, median_seconds, replay_seconds

Row = dict[str, Any]
# A library that is called without torch's dispatcher wins on overhead alone below this.
OVERHEAD_SECONDS = 20e-6
# Below this, entering a compiled function is most of both sides' time.
COMPILED_SECONDS = 200e-6


def heading(case: Case, interface: str) -> Row:
    row: Row = {"op": case.op.name, "case": case.label + ", fwd+bwd" * bool(case.gradients)}
    return row | {"interface": interface, "threads": torch.get_num_threads()}


def measure(
    case: Case, device: torch.device, interface: str, libraries: Collection[str], budget: float
) -> Row:
    """`libraries` are the optional peers to try, from `peers.NAMES`."""
    row = heading(case, interface)
    calls = Calls(case, device, interface)
    ours = calls.ours()
    answer = ours()
    try:
        check(case, answer, calls.expected()())
    except AssertionError as error:
        return {**row, "error": f"Wrong answer. {error}"}

    in_torch = dict(calls.torch_peers("torch.compile" in libraries))
    # The table's torchvision column stands whatever its answer; `expected` knows its faults.
    shares = {"torchvision": 1.0} if "torchvision" in in_torch else {}
    for name, call in in_torch.items():
        if name != "torchvision":
            shares[name] = agreement(case, call(), answer)
        elif case.op.expected or interface == "compiled" or device.type == "cuda":
            call()  # the check has not warmed it up
    timed = {"ours": ours, **in_torch}
    if device.type == "cpu" and not case.gradients:
        for rival in peers.rivals(case, libraries):
            try:
                shares[rival.name] = agreement(case, rival.read(rival.run()), answer)
            except BaseException as error:  # powerboxes panics on some rotated boxes
                if type(error).__name__ != "PanicException":
                    raise
                continue
            timed[rival.name] = Call(rival.run)
    if case.args:
        read = case.op.bytes_read(*case.args) if case.op.bytes_read else total_bytes(case.args)
        output_gradient = total_bytes(calls.args) - total_bytes(case.args)
        timed["floor"] = _copy(read + output_gradient + total_bytes(answer), device)
    kept = case.op.kept(answer) if case.op.kept else None
    del answer

    seconds = median_seconds(timed, device, budget)
    ms = {name: value * 1e3 for name, value in seconds.items()}
    row |= {"ours_ms": ms["ours"], "torchvision_ms": ms.get("torchvision"), "kept": kept}
    row["ratio"] = ms["torchvision"] / ms["ours"] if "torchvision" in ms else None
    row["goal"] = (case.goal if interface == "eager" else None) if device.type == "cpu" else 2
    row["peers"] = {name: {"ms": ms[name], "agreement": share} for name, share in shares.items()}
    counting = [
        name
        for name, share in shares.items()
        if share >= AGREEING and (name in in_torch or seconds[name] >= OVERHEAD_SECONDS)
    ]
    if fastest := min(counting, key=ms.__getitem__, default=None):
        parity = interface == "compiled" and seconds[fastest] < COMPILED_SECONDS
        row |= {"fastest_peer": fastest, "peer_ratio": ms[fastest] / ms["ours"]}
        row["peer_goal"] = (1 if parity else 2) if case.args else None
    peak = peak_bytes(ours, device)
    row |= {"floor_ms": ms.get("floor"), "peak_mb": None if peak is None else peak / 1e6}
    if device.type == "cuda" and case.args and not case.op.syncs and interface != "compiled":
        replayed = {"ours"} if case.op.torchvision_syncs else {"ours", "torchvision"}
        for name in replayed & set(timed):
            replay = replay_seconds(timed[name], device)
            row[f"{name}_graph_ms"] = replay and replay * 1e3
    return row


def _copy(moved: int, device: torch.device) -> Call:
    """A copy that reads and writes `moved` bytes in all, with no page faults."""
    halves = (torch.zeros(moved // 8 + 1, device=device) for _ in range(2))
    return Call(Tensor.copy_, tuple(halves))
