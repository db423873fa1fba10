"""What a file in cases/ is made of: its ops, and the rows that call them."""

import importlib
import math
import pkgutil
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from . import cases

Function = Callable[..., Any]

# A run that is cut short should have the core ops, and lack the whole models.
FIRST = ("nms", "roi", "box_iou", "box_coder", "match", "stages")
LAST = ("faster_rcnn", "patched")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    quick: bool  # a few seconds for each op family, and no downloads
    seed: int


@dataclass(frozen=True)
class Op:
    """How to run and check one op. Every function here takes a row's arguments."""

    name: str  # the adapters in peers/ are found by it
    ours: Function
    torchvision: Function | None  # or the tensor code that a user of torchvision would write
    tolerance: float = 0  # how far answers may differ, as a share of a tensor's largest value
    gradient_tolerance: float = 1e-5
    expected: Function | None = None  # the right answer, where torchvision's is not
    compare: Callable[[Any, Any], None] | None = None  # raises, in place of the tolerance
    rivals: Mapping[str, Function] = field(default_factory=dict)  # other ways to do it in torch
    kept: Callable[[Any], int] | None = None  # counts the boxes that a result keeps
    bytes_read: Function | None = None  # where the op need not read all of its arguments
    fusable: bool = False  # torchvision's is tensor code, so torch.compile of it is a peer
    patched: bool = False  # `patch_torchvision` routes torchvision's to ours
    syncs: bool = False  # the result's length depends on the data, so no CUDA graph can hold it
    torchvision_syncs: bool = False  # in a way that torch's sync debug mode cannot see


@dataclass(frozen=True)
class Case:
    op: Op
    label: str
    args: tuple[Any, ...] = ()  # on any device; a whole model has none, and gets no floor
    goal: float | None = None  # the ratio over torchvision to reach on a CPU with two threads
    gradients: int = 0  # with this many leading arguments differentiated, backward is timed too


class Draw(random.Random):
    """The choices that make one cell of the sweep."""

    def size(self, low: int, high: int) -> int:
        """Log-uniform, with both ends included."""
        return int(math.exp(self.uniform(math.log(low), math.log(high + 1))))

    def dtype(self) -> torch.dtype:
        dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float64
        return self.choices(dtypes, weights=(3, 1, 1, 1))[0]

    def tensor_seed(self) -> int:
        return self.randrange(2**31)


def families() -> list[ModuleType]:
    """Each has `OPS`, its fixed rows `cases(settings)`, and may have `draw(op, choose)`."""
    found = [module.name for module in pkgutil.iter_modules(cases.__path__)]
    names = [*FIRST, *(name for name in found if name not in FIRST + LAST), *LAST]
    return [importlib.import_module(f"{cases.__name__}.{name}") for name in names]


def known_ops() -> dict[str, Op]:
    return {op.name: op for family in families() for op in family.OPS}
