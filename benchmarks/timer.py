"""The one timer: a clock on the CPU; events, cold inputs and graph replay on CUDA."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from .case import Function
from .memory import copies, total_bytes

ROUNDS = 5
SAMPLE_SECONDS = 2e-4  # short calls are timed in batches of this length
MOST_COPIES = 256  # inputs too small to pass the L2 cache with these are bound by the launch


@dataclass(frozen=True)
class Call:
    function: Function
    args: tuple[Any, ...] = ()
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # not timed

    def __call__(self) -> Any:
        with self.context():
            return self.function(*self.args)


def _rotation(args: tuple[Any, ...], device: torch.device) -> list[tuple[Any, ...]]:
    """On CUDA, enough copies of the arguments that each has left the L2 cache by its next turn."""
    if device.type != "cuda" or not total_bytes(args):
        return [args]
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    count = min(2 * cache // total_bytes(args), MOST_COPIES - 1)
    return [args, *(copies(args, device) for _ in range(count))]


def _seconds_a_call(
    function: Function, inputs: Iterator[tuple[Any, ...]], calls: int, device: torch.device
) -> float:
    batch = list(itertools.islice(inputs, calls))
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        end.record(stream)  # an event is created by its first record, which must not be timed
        torch.cuda.synchronize(device)
        begin.record(stream)
        for args in batch:
            function(*args)
        end.record(stream)
        end.synchronize()
        return begin.elapsed_time(end) / 1e3 / calls
    start = time.perf_counter()
    for args in batch:
        function(*args)
    return (time.perf_counter() - start) / calls


def median_seconds(
    calls: Mapping[str, Call], device: torch.device, budget: float
) -> dict[str, float]:
    """The time of each call, which has run before, spending about `budget` seconds on each.

    They take turns, so a change in the machine's load falls on all of them. One that outlasts the
    budget runs twice, or once if it outlasts a second. On CUDA each sample is a single call on an
    idle card, so that it includes the launch.
    """
    inputs = {name: itertools.cycle(_rotation(call.args, device)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn, (name, call) in itertools.product(range(ROUNDS), calls.items()):
        taken = samples[name]
        if taken and min(taken) > (budget if turn >= 2 else 1):
            continue
        with call.context():
            end = time.perf_counter() + budget / ROUNDS
            while True:
                batched = taken and device.type == "cpu"
                count = max(1, round(SAMPLE_SECONDS / taken[-1])) if batched else 1
                taken.append(_seconds_a_call(call.function, inputs[name], count, device))
                if time.perf_counter() > end:
                    break
    return {name: statistics.median_low(taken) for name, taken in samples.items()}


def empty_call_seconds(device: torch.device) -> float:
    """What the timer reports for a call that does nothing. Every row includes it."""
    return median_seconds({"empty": Call(lambda: None)}, device, 0.05)["empty"]


def replay_seconds(call: Call, device: torch.device) -> float | None:
    """A call's time inside a CUDA graph; None if it makes torch sync, which no graph can hold."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    rotation = _rotation(call.args, device)
    with call.context(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for args in rotation:
            call.function(*args)
    times = [_seconds_a_call(graph.replay, iter([()]), 1, device) for _ in range(1 + ROUNDS)]
    return statistics.median_low(times[1:]) / len(rotation)
