"""torch's rules for a product's shapes, dtypes and devices, with errors that name the values."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from triton_gemm.core.call import GROUPED, LAYERS, SCALED, UPDATES, Call
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import FLOATS, FP8, PRECISIONS
from triton_gemm.epilogues import program
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.formats.packed import PackedShape
from triton_gemm.internals.symbolic import may_equal, surely

KERNELS_DTYPES = "fp16, bf16, fp32, fp64, complex64 with a linear epilogue, and int8 into int32"

_RANKS = {"mm": 2, "bmm": 3, "addmm": 2, "baddbmm": 3, SCALED: 2}
_HALVES = (torch.float16, torch.bfloat16)
_SCALED_RESULTS = (torch.bfloat16, torch.float16, torch.float32)
# What a public function calls a tensor, where that is not its name in a `Call`.
_PARAMETERS = {
    "linear": {"a": "x", "b": "weight", "addend": "bias"},
    "gated_linear": {
        "a": "x", "b": "gate_weight", "addend": "gate_bias", "up": "up_weight",
        "up_addend": "up_bias",
    },
    SCALED: {"addend": "bias"},
    **{op: {"addend": "c"} for op in UPDATES},
}  # fmt: skip


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def by_parameter(call: Call) -> dict[str, Any]:
    """Its tensors, by the names that the caller knows."""
    named = {_parameter(call, name): x for name, x in call.named.items()}
    return named if call.out is None else {**named, "out": call.out}


def _parameter(call: Call, name: str) -> str:
    return _PARAMETERS.get(call.op, {}).get(name, name)


def result_of(call: Call) -> TensorSpec:
    """Contiguous. Raises if the operands' shapes do not multiply."""
    return TensorSpec.contiguous(_shape(call), _dtype(call))


def _shape(call: Call) -> tuple[int, ...]:
    a, b = call.tensors[:2]
    if call.packed:
        return result_shape("linear", a.shape, call.packed[1:])
    shape = result_shape(call.op, a.shape, b.shape)
    if call.op != GROUPED:
        return shape
    # A b of two dimensions is for gradients: the offsets then divide K.
    return shape[1:] if len(b.shape) == 3 else (call.tensors[2].shape[0], *shape)


def _dtype(call: Call) -> torch.dtype:
    """A float32 residual widens the result, as adding it would."""
    widens = "residual" in call.epilogue.inputs and call.named["residual"].dtype == torch.float32
    return torch.float32 if widens else call.out_dtype or call.tensors[0].dtype


def result_shape(op: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape of `torch.<op>` on operands of shapes `a` and `b`."""

    def refuse(cause: str) -> RuntimeError:
        return RuntimeError(f"{op} cannot multiply shapes {tuple(a)} and {tuple(b)}: {cause}")

    if op in _RANKS and not len(a) == len(b) == _RANKS[op]:
        hint = "" if op == "scaled_mm" else "; matmul takes any number"
        raise refuse(f"both must have {_RANKS[op]} dimensions{hint}")
    if not a or not b:
        raise refuse("both need at least one dimension")
    if op in LAYERS:
        if len(b) > 2:
            raise refuse("a weight has at most 2 dimensions")
        if surely(a[-1] != b[-1]):
            raise refuse(f"the last sizes {a[-1]} and {b[-1]} differ")
        return (*a[:-1], *b[:-1])
    b_rows = b[-2] if len(b) > 1 else b[0]
    if surely(a[-1] != b_rows):
        raise refuse(f"the inner sizes {a[-1]} and {b_rows} differ")
    if _RANKS.get(op) == 3 and surely(a[0] != b[0]):
        raise refuse(f"the batch sizes {a[0]} and {b[0]} differ; matmul broadcasts, {op} does not")

    batch = []
    for a_size, b_size in zip_longest(a[-3::-1], b[-3::-1], fillvalue=1):
        if not (surely(a_size == 1) or surely(b_size == 1)):
            if surely(a_size != b_size):
                raise refuse(f"the batch sizes {a_size} and {b_size} do not broadcast")
            torch._check(a_size == b_size)  # as torch assumes of sizes that depend on data
        batch.append(b_size if surely(a_size == 1) else a_size)
    return (*reversed(batch), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def check_dtypes(call: Call) -> None:
    op, a, b = call.op, call.tensors[0].dtype, call.tensors[1].dtype
    allowed: tuple[Any, ...] = (a, torch.float32) if a in _HALVES else (a,)
    if op == SCALED:
        if not (a in FP8 and b in FP8) and not a == b == torch.int8:
            raise RuntimeError(
                f"{op} needs operands that are each {_either(FP8)}, or both {torch.int8}, "
                f"but got {a} and {b}"
            )
        allowed = _SCALED_RESULTS
    elif a != b or (op == GROUPED and a not in _HALVES):
        which = f", {_either(_HALVES)}" if op == GROUPED else ""
        raise RuntimeError(f"{op} needs operands of one dtype{which}, but got {a} and {b}")
    elif a == torch.int8 and op not in UPDATES:
        allowed = (a, torch.int32)
    if (a if call.out_dtype is None else call.out_dtype) not in allowed:
        raise RuntimeError(
            f"{op} on {a} operands takes out_dtype {_either(allowed)}, but got {call.out_dtype!r}"
        )


def suits_the_kernels(call: Call) -> bool:
    dtype, epilogue = call.tensors[0].dtype, call.epilogue
    if dtype == torch.complex64:  # the epilogue sees real and imaginary parts, and must be linear
        return epilogue.name == PLAIN.name and epilogue.activation_name is None
    is_integer = dtype == torch.int8 and call.out_dtype == torch.int32
    return dtype in FLOATS or is_integer or call.op == SCALED


def has_real_rows(x: torch.Tensor, call: Call) -> bool:
    """Whether a complex `out` or addend lies as the kernels need: as a real one twice as wide."""
    b = call.as_matmul().tensors[1]
    n = b.shape[-1] if b.dim() > 1 else 1
    return not x.is_conj() and (n <= 1 or (x.shape[-1:] == (n,) and x.stride(-1) == 1))


def check_precision(precision: object) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be None or one of {PRECISIONS}, but got {precision!r}")


def check_types(call: Call) -> None:
    for name, x in by_parameter(call).items():
        if not isinstance(x, torch.Tensor):
            raise not_a_tensor(call.op, name, x)
        if call.op in (SCALED, GROUPED) and not is_dense(x):  # torch has no general form of these
            raise RuntimeError(f"{call.op} needs dense tensors, but {name} is sparse or nested")


def not_a_tensor(op: str, name: str, value: object) -> TypeError:
    return TypeError(f"{op} needs a tensor for {name}, but got {type(value).__name__}")


def number(op: str, name: str, value: Any) -> Any:
    """alpha or beta as a Python number. torch also takes a tensor with no dimensions."""
    if isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)):
        return value
    if getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False):
        return value.item()
    raise TypeError(f"{op} needs a number for {name}, but got {type(value).__name__}")


def accumulates(c: object, a: object, out: object) -> bool:
    """Whether an update adds 16-bit products to a float32 buffer."""
    c_dtype, a_dtype, out_dtype = (getattr(x, "dtype", None) for x in (c, a, out))
    return a_dtype in _HALVES and c_dtype == out_dtype == torch.float32


def check(call: Call) -> tuple[tuple[int, ...], torch.dtype]:
    """Raise where torch would; otherwise return the result's shape and dtype."""
    if call.packed:
        call = _checked_as_a_layer(call, call.packed)
    op, out, (a, b) = call.op, call.out, call.tensors[:2]
    if op == GROUPED and b.dim() == 3 and not may_equal(call.tensors[2].shape, b.shape[:1]):
        raise RuntimeError(
            f"{op} needs an offset for each of b's {b.shape[0]} matrices, "
            f"but offs has shape {tuple(call.tensors[2].shape)}"
        )
    shape = _shape(call)
    check_dtypes(call)
    if a.device != b.device:
        raise RuntimeError(f"{op} needs operands on one device, but got {a.device} and {b.device}")
    for name, value in zip(call.epilogue.scalars, call.scalars, strict=True):
        if isinstance(value, complex) and not a.is_complex():
            raise RuntimeError(f"{op} on {a.dtype} operands needs a real {name}, but got {value}")
    for name, tensor in zip(call.names[2:], call.tensors[2:], strict=False):
        if name not in call.epilogue.outputs + call.epilogue.reductions:
            _check_further(call, name, tensor, shape)
    if op == SCALED:
        call.formats()
    dtype = _dtype(call)
    if out is None:
        return shape, dtype
    if out.device != a.device:
        raise RuntimeError(f"{op} has operands on {a.device}, but out is on {out.device}")
    if out.dtype != dtype:
        raise RuntimeError(f"{op} gives {dtype} here, but out is {out.dtype}")
    if out.layout == torch.strided and may_equal(out.shape, shape) and not surely(out.numel() == 0):
        strides = out.stride()
        axes = zip(shape, strides, strict=True)
        if any(surely(size > 1) and surely(stride == 0) for size, stride in axes):
            raise RuntimeError(
                f"{op} cannot write to out of shape {shape} and strides {strides}: "
                "several of its elements share one memory location"
            )
    return shape, dtype


def _checked_as_a_layer(call: Call, packed: PackedShape) -> Call:
    dtype = call.tensors[0].dtype
    if dtype not in _HALVES:
        raise RuntimeError(f"a packed weight needs x to be {_either(_HALVES)}, but got {dtype}")

    def weight_for(blocks: torch.Tensor) -> torch.Tensor:
        check_blocks(blocks, packed)
        return blocks.new_empty((), dtype=dtype).expand(packed.n, packed.k)

    return call.as_layer(weight_for)


def check_blocks(blocks: torch.Tensor, packed: PackedShape) -> None:
    if blocks.dtype != torch.uint8 or not may_equal(blocks.shape, packed.stored):
        raise RuntimeError(
            f"a {packed.packing.codes} weight of shape {packed[1:]} is stored as {torch.uint8} of "
            f"shape {packed.stored}, but got {blocks.dtype} of shape {tuple(blocks.shape)}"
        )


def check_grouped_ranks(a: torch.Tensor, b: torch.Tensor) -> None:
    if a.dim() != 2 or b.dim() != 3:
        raise RuntimeError(
            "grouped_mm needs a of shape (M, K) and b of shape (G, K, N), "
            f"but got {tuple(a.shape)} and {tuple(b.shape)}"
        )


def _check_further(call: Call, name: str, x: torch.Tensor, shape: tuple[int, ...]) -> None:
    """For a tensor other than a, b and out."""
    op, (a, b) = call.op, call.tensors[:2]
    known_as = "an input" if program.is_traced(call.epilogue) else _parameter(call, name)
    if x.dtype not in (allowed := _allowed_dtypes(call, name)):
        raise RuntimeError(
            f"{op} on {a.dtype} operands needs {known_as} to be {_either(allowed)}, "
            f"but got {x.dtype}"
        )
    if x.device != a.device:
        raise RuntimeError(f"{op} has operands on {a.device}, but {known_as} is on {x.device}")
    if name in call.epilogue.weights and not may_equal(x.shape, b.shape):
        raise RuntimeError(
            f"{op} needs {_parameter(call, 'b')} and {known_as} of one shape, "
            f"but got {tuple(b.shape)} and {tuple(x.shape)}"
        )
    if op == SCALED and name == "addend" and not may_equal(x.shape, shape[1:]):
        raise RuntimeError(f"{op} needs a bias of shape {shape[1:]}, but got {tuple(x.shape)}")
    if name in call.epilogue.inputs and not _broadcasts(x.shape, shape):
        raise RuntimeError(
            f"{op} gives shape {tuple(shape)} here, "
            f"to which {known_as} of shape {tuple(x.shape)} does not broadcast"
        )


def _allowed_dtypes(call: Call, name: str) -> tuple[torch.dtype, ...]:
    own = call.tensors[0].dtype
    if call.op == GROUPED:
        return torch.int32, torch.int64
    if call.op == SCALED:
        return _SCALED_RESULTS if name == "addend" else (torch.float32,)
    if program.is_traced(call.epilogue):
        return program.INPUT_DTYPES
    if call.epilogue.owner:
        return own, torch.float32, torch.int32
    if name == "residual":
        return own, *((torch.float32,) if own in _HALVES else _HALVES * (own == torch.float32))
    if name in call.epilogue.weights or call.out_dtype is None or call.out_dtype == own:
        return (own,)
    return own, call.out_dtype


def _either(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(map(str, dtypes))


def _broadcasts(sizes: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(sizes[::-1], shape[::-1], strict=False)
    clashes = (surely(size != full) and not surely(size == 1) for size, full in pairs)
    return len(sizes) <= len(shape) and not any(clashes)
