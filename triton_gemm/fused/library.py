"""`triton_gemm::fused`: the operator that a compiled graph holds for a fused function's kernel.

No exported program has it, so its schema and its text may change with any release.
"""

import functools
import json
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from triton_gemm.core import rules
from triton_gemm.core.call import PACKED, Call
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.epilogues.program import Program
from triton_gemm.fused import running
from triton_gemm.internals import torch_internals
from triton_gemm.ops import unpacking
from triton_gemm.ops.library import LIBRARY
from triton_gemm.version import __version__

_SCHEMA = f"""fused(
    Tensor[] tensors, str program, ScalarType? out_dtype, str? precision, str? config, int mode,
    bool is_packed, {unpacking.SHAPE_SCHEMA}
) -> Tensor[]"""
_NOT_PACKED = "", 0, torch.float32, 0, 0


def text_of(program: Program, numbers: tuple[float, ...]) -> str:
    """The release's number keeps torch's caches from serving another release's backward pass."""
    return json.dumps([__version__, astuple(program), numbers])


def multiply(call: Call, text: str) -> list[Tensor]:
    config = None if call.config is None else str(call.config)
    shape = _NOT_PACKED if call.packed is None else unpacking.flattened(call.packed)
    settings = call.out_dtype, call.precision, config, call.mode, call.packed is not None
    return torch.ops.triton_gemm.fused.default(list(call.tensors), text, *settings, *shape)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[Program, tuple[float, ...]]:
    version, (steps, inputs, scalars, results), numbers = json.loads(text)
    if version != __version__:
        raise RuntimeError(f"this graph was compiled with triton_gemm {version}; compile it again")
    return Program(tuple(map(tuple, steps)), inputs, scalars, tuple(results)), tuple(numbers)


def _unpack(tensors: list[Tensor], text: str, *settings: Any) -> tuple[Call, Program]:
    dtype, precision, config, mode, is_packed, *shape = settings
    program, numbers = _parsed(text)
    op, packed = (PACKED, unpacking.shape_from(*shape)) if is_packed else ("matmul", None)
    fields = numbers, op, PLAIN, mode, dtype, precision, config, False, packed
    return Call(tuple(tensors), None, *fields), program


def _real(*arguments: Any) -> list[Tensor]:
    return [x.contiguous() for x in running.launch(*_unpack(*arguments))]


def _fake(*arguments: Any) -> list[Tensor]:
    call, program = _unpack(*arguments)
    shape, dtype = rules.check(running.with_epilogue(call, program))
    return [call.tensors[0].new_empty(shape, dtype=dtype) for _ in program.results]


def _autograd(*arguments: Any) -> list[Tensor]:
    """The same autograd function as an eager call's, around this operator."""
    call, program = _unpack(*arguments)

    def below(_: Call, wanted: Program) -> list[Tensor]:
        text = arguments[1] if wanted is program else text_of(wanted, call.scalars)
        with torch_internals.below_autograd():
            return _FUSED(arguments[0], text, *arguments[2:])

    return list(running.multiply(call, program, below))


LIBRARY.define(_SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
_FUSED = torch.ops.triton_gemm.fused.default
torch.library.register_kernel(_FUSED, None, _real, lib=LIBRARY)
torch.library.register_fake(_FUSED, _fake, lib=LIBRARY)
LIBRARY.impl(_FUSED, torch_internals.disable_dynamo(_autograd), "Autograd")
