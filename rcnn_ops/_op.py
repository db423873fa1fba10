"""The Python side of a compiled op: fake kernel, autograd, vmap, ONNX and TorchScript."""

import importlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch._ops import OpOverload
from torch.compiler import is_compiling
from torch.jit._builtins import _register_builtin
from torch.utils._pytree import tree_map

from ._autograd import Rule, with_autograd
from ._library import CUDA_LOADED

_LIBRARY = torch.library.Library("rcnn_ops", "FRAGMENT")
_VALUE_ERROR = "Invalid value: "  # how the messages of csrc/common/check.h's ValueError begin


def define_op(
    name: str,
    fake: Rule,
    *,
    differentiable: bool = True,
    backward: Rule | None = None,
    save: Rule | None = None,
    plain: Rule | None = None,
    onnx: Rule | None = None,
) -> Rule:
    """Completes ``torch.ops.rcnn_ops.<name>`` and returns the function to call it through.

    That function takes every argument of the schema, by position. TorchScript compiles it to the
    op itself. Only the first argument may be a list of tensors that need gradients.

    Args:
        fake: gives outputs of the right shape, strides and dtype without computing them.
        differentiable: False if the outputs never carry a gradient, as with indices.
        backward: ``backward(needs, *output_grads, *saved)`` gives the gradients of the leading
            arguments; ``needs`` tells which are wanted. Without it, differentiating raises.
        save: ``save(args, output)`` gives ``saved``, tensors or not. The default is the arguments.
        plain: the op as tensor code, which then serves forward mode, second derivatives,
            ``torch.func`` and ONNX. It needs the default ``save``.
        onnx: what ONNX export records in the op's place, if that is not ``plain``.
    """
    op: OpOverload = getattr(torch.ops.rcnn_ops, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_vmap(op, _one_at_a_time(op), lib=_LIBRARY)
    # The dispatcher gets the same rule that eager calls reach without the detour through it.
    eager = with_autograd(op, backward, save, plain) if differentiable else op._op
    _LIBRARY.impl(name, eager if differentiable else torch.library.fallthrough_kernel, "Autograd")
    for key in ("QuantizedCPU", "QuantizedCUDA"):
        _LIBRARY.impl(name, lambda *args: refuse_quantized(), key)
    if not CUDA_LOADED:
        _LIBRARY.impl(name, _refuse_cuda, "CUDA")
    portable = onnx or plain

    def call(*args: Any) -> Any:
        if is_compiling() or _is_tracing():
            return portable(*args) if portable and torch.onnx.is_in_onnx_export() else op(*args)
        try:
            return eager(*args)
        except RuntimeError as error:
            if str(error).startswith(_VALUE_ERROR):
                raise ValueError(*error.args) from None
            raise

    _register_builtin(call, op.name())
    return call


def result_dtype(*boxes: Tensor) -> torch.dtype:
    """Box ops give float32 unless an input is float64."""
    return torch.float64 if any(b.dtype == torch.float64 for b in boxes) else torch.float32


def compute_dtype(*boxes: Tensor) -> torch.dtype:
    """Box ops compute integers in float64."""
    return result_dtype(*boxes) if all(b.is_floating_point() for b in boxes) else torch.float64


def traceable_torchvision() -> Any:
    """torchvision's operators, which the tracing ONNX exporter knows once they are imported."""
    trace, set_trace = torch._C._get_tracing_state(), torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_trace(None)  # the import calls an operator that cannot be traced
    try:
        importlib.import_module("torchvision")
    finally:
        set_trace(trace)
    return torch.ops.torchvision


def _one_at_a_time(op: OpOverload) -> Rule:
    def rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        def pick(value: Any, dim: Any, index: int) -> Any:
            if isinstance(dim, list):
                return [pick(v, d, index) for v, d in zip(value, dim, strict=True)]
            return value if dim is None else value.select(dim, index)

        results = [op(*pick(args, list(in_dims), index)) for index in range(info.batch_size)]
        stacked = tree_map(lambda *parts: torch.stack(parts), *results)
        return stacked, tree_map(lambda _: 0, stacked)

    return rule


def refuse_quantized() -> None:
    raise TypeError("rcnn_ops does not take quantized tensors; call .dequantize() on them first")


def _refuse_cuda(*args: Any) -> NoReturn:
    raise RuntimeError(
        "rcnn_ops was built without CUDA but got a CUDA tensor. Put nvcc on PATH (or set CUDACXX) "
        "and run `pip install --force-reinstall --no-deps --no-cache-dir` on the rcnn_ops source."
    )
