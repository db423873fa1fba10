"""The first cases of the fuzz, and proof that it notices a wrong result."""

import inspect

import pytest

import rcnn_ops
from tests.fuzz.backends import Card, Cpu, Emulated
from tests.fuzz.case import MAKERS
from tests.fuzz.check import Mismatch, check, op_of
from tests.helpers import threads

CASES = 1500
ISAS = [Cpu(name) for name in rcnn_ops.build_info()["supported_isas"]]


def check_all(op, backends):
    with threads(1):
        for seed in range(CASES):
            if op_of(seed) == op:
                check(seed, backends)


def test_every_public_op_is_fuzzed():
    """The modules only call the functions."""
    functions = {name for name in rcnn_ops.__all__ if not inspect.isclass(getattr(rcnn_ops, name))}
    assert functions - set(MAKERS) == {"build_info", "patch_torchvision", "unpatch_torchvision"}


@pytest.mark.cpu
@pytest.mark.emulated
@pytest.mark.parametrize("op", MAKERS)
def test_every_isa_and_the_emulator_agree_with_the_reference(op):
    check_all(op, [*ISAS, Emulated()])


@pytest.mark.cuda
@pytest.mark.parametrize("op", MAKERS)
def test_the_card_agrees_with_the_reference(op):
    check_all(op, [ISAS[-1], Card()])


class Spoiled(Cpu):
    """Moves one value of the last result, which is a gradient if there is any, by 1%, or by 1."""

    def run(self, job):
        *results, last = super().run(job)
        values = last.flatten().clone()
        if len(values):
            place = values.double().abs().nan_to_num(0, 0).argmax()
            values[place] = values[place] * 1.01 if last.is_floating_point() else values[place] - 1
        return [*results, values.view(last.shape)]


@pytest.mark.parametrize("op", MAKERS)
def test_one_wrong_value_is_noticed(op):
    with pytest.raises(Mismatch, match=r"result \d at .* is not in"):
        check_all(op, [Spoiled("baseline")])
