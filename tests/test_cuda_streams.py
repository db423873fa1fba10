"""What only a card shows, for every op: streams, threads and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.catalogue import ENTRIES
from tests.helpers import assert_identical

pytestmark = pytest.mark.cuda

# Selection takes other kernels for many boxes.
LARGE = {"nms": 40000, "soft_nms": 9000, "padded_nms": 40000, "generate_proposals": 9000}
CALLS = [*((name, 300) for name in ENTRIES), *LARGE.items(), ("select_detections", 9000)]


def inputs(name, size, device="cuda"):
    return [tensor.to(device) for tensor in ENTRIES[name].arguments(size)]


def both_passes(name, tensors):
    """The outputs and their gradients, with no copy from the host."""
    entry = ENTRIES[name]
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[: entry.gradients]]
    outputs = tree_leaves(entry.function(*leaves, *tensors[entry.gradients :]))
    values = [output.detach() for output in outputs]
    return [*values, *(torch.autograd.grad(outputs, leaves, values) if leaves else ())]


def fill(tensors, values):
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


@pytest.mark.parametrize(("name", "size"), [c for c in CALLS if ENTRIES[c[0]].fixed_shape])
def test_a_cuda_graph_replays_both_passes_on_new_inputs(name, size):
    fresh = inputs(name, size)
    held, expected = [torch.zeros_like(tensor) for tensor in fresh], both_passes(name, fresh)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = both_passes(name, held)
    graph.replay()  # leaves its state in the scratch memory of the next replay
    fill(held, fresh)
    graph.replay()
    assert_identical(actual, expected)


@pytest.mark.parametrize(("name", "size"), CALLS)
def test_both_passes_wait_for_earlier_work_on_the_current_stream(name, size):
    fresh = inputs(name, size)
    held, expected = [torch.zeros_like(tensor) for tensor in fresh], both_passes(name, fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        both_passes(name, held)  # so that no later allocation waits for the card
        torch.cuda._sleep(20_000_000)  # cycles; a kernel on another stream would run meanwhile
        fill(held, fresh)
        actual = both_passes(name, held)
    torch.cuda.synchronize()
    assert_identical(actual, expected)


@pytest.mark.parametrize(("name", "size"), CALLS)
def test_a_new_thread_runs_on_the_card_that_holds_the_inputs(name, size):
    tensors = inputs(name, size, f"cuda:{torch.cuda.device_count() - 1}")
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(both_passes, name, tensors).result()
    assert_identical(actual, both_passes(name, tensors))
