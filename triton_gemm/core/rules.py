"""torch's rules for a product's shapes, dtypes and devices, with errors that name the values."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from triton_gemm import scales
from triton_gemm.core.problem import FLOATS, FP8, PRECISIONS
from triton_gemm.fusion import ACTIVATIONS, Fusion
from triton_gemm.internals.symbolic import may_equal, surely

UPDATES = ("addmm", "baddbmm")
LAYERS = ("linear", "gated_linear")  # their b is a weight, of shape (N, K)

_RANKS = {"mm": 2, "bmm": 3, "addmm": 2, "baddbmm": 3, "scaled_mm": 2}
_HALVES = (torch.float16, torch.bfloat16)
_BYTES = (*FP8, torch.int8)
_SCALED_RESULTS = (torch.bfloat16, torch.float16, torch.float32)
_NAMES = {
    "linear": ("x", "weight", "out", "bias", "residual", "", ""),
    "gated_linear": ("x", "gate_weight", "out", "gate_bias", "", "up_weight", "up_bias"),
}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def names(op: str) -> tuple[str, ...]:
    """What the function calls a, b, out and a `Fusion`'s terms."""
    return _NAMES.get(op, ("a", "b", "out", "c", "residual", "up", "up_addend"))


def as_matmul(op: str, b: torch.Tensor, fusion: Fusion) -> tuple[torch.Tensor, Fusion]:
    """With any weights transposed."""
    if op not in LAYERS or b.dim() != 2:
        return b, fusion
    if fusion.up is not None and fusion.up.dim() == 2:
        fusion = fusion._replace(up=fusion.up.t())
    return b.t(), fusion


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


def result_dtype(
    op: str, a: torch.dtype, b: torch.dtype, out_dtype: torch.dtype | None
) -> torch.dtype:
    if a != b:
        raise RuntimeError(f"{op} needs operands of one dtype, but got {a} and {b}")
    if out_dtype is None:
        return a
    allowed = (a, torch.float32) if a in _HALVES else (a,)
    if a == torch.int8 and op not in UPDATES:
        allowed = (a, torch.int32)
    if out_dtype not in allowed:
        raise RuntimeError(
            f"{op} on {a} operands takes out_dtype {_either(allowed)}, but got {out_dtype!r}"
        )
    return out_dtype


def suits_the_kernels(
    dtype: torch.dtype, out_dtype: torch.dtype | None, fusion: Fusion | None
) -> bool:
    is_scaled = fusion is not None and bool(fusion.scales)
    return dtype in FLOATS or is_scaled or (dtype, out_dtype) == (torch.int8, torch.int32)


def check_precision(precision: object) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be None or one of {PRECISIONS}, but got {precision!r}")


def check_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(
            f"activation must be None or one of {tuple(ACTIVATIONS)}, but got {activation!r}"
        )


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


def check_operands(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    fusion: Fusion | None = None,
) -> tuple[tuple[int, ...], torch.dtype]:
    """Raise where torch would; otherwise return the result's shape and dtype."""
    if fusion is not None and fusion.scales:
        return _check_scaled(a, b, out_dtype, fusion)
    if fusion is not None and fusion.offsets is not None:
        return _check_grouped(a, b, fusion.offsets)
    shape = result_shape(op, a.shape, b.shape)
    dtype = result_dtype(op, a.dtype, b.dtype, out_dtype)
    if a.device != b.device:
        raise RuntimeError(f"{op} needs operands on one device, but got {a.device} and {b.device}")
    if fusion is not None:
        dtype = _check_fusion(op, a, b, fusion, shape, dtype)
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


def check_memory(
    op: str, tensors: Sequence[torch.Tensor], extents: Sequence[tuple[int, int]]
) -> None:
    """Raise if a storage is too small for its tensor. An extent is an item's and the span's bytes.

    FSDP and offloading free a storage and keep the tensor. A kernel that read it would end the
    CUDA context.
    """
    for place, tensor in enumerate(tensors):  # quicker than `zip`
        itemsize, span = extents[place]
        needed, held = tensor.storage_offset() * itemsize + span, tensor.untyped_storage().nbytes()
        if needed > held and span:
            raise RuntimeError(
                f"{op} got a tensor of shape {tuple(tensor.shape)} that needs {needed} bytes, but "
                f"its storage has {held}: it was freed, or is not allocated yet"
            )


def _check_scaled(
    a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None, fusion: Fusion
) -> tuple[tuple[int, ...], torch.dtype]:
    op, bias, (scale_a, scale_b) = "scaled_mm", fusion.addend, fusion.scales
    m, n = result_shape(op, a.shape, b.shape)
    if not (a.dtype in FP8 and b.dtype in FP8) and not a.dtype == b.dtype == torch.int8:
        raise RuntimeError(
            f"{op} needs operands that are each {_either(FP8)}, or both {torch.int8}, "
            f"but got {a.dtype} and {b.dtype}"
        )
    if out_dtype is None or out_dtype not in _SCALED_RESULTS:
        raise RuntimeError(
            f"{op} takes out_dtype {_either(_SCALED_RESULTS)}, but got {out_dtype!r}"
        )
    _check_companion(op, a, "b", b, _BYTES)
    _check_companion(op, a, "scale_a", scale_a, (torch.float32,))
    _check_companion(op, a, "scale_b", scale_b, (torch.float32,))
    scales.are_blockwise(m, n, a.shape[1], scale_a.shape, scale_b.shape)
    if bias is not None:
        _check_companion(op, a, "bias", bias, _SCALED_RESULTS)
        if not may_equal(bias.shape, (n,)):
            raise RuntimeError(f"{op} needs a bias of shape {(n,)}, but got {tuple(bias.shape)}")
    return (m, n), out_dtype


def _check_grouped(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor
) -> tuple[tuple[int, ...], torch.dtype]:
    """A b of two dimensions is for gradients: the offsets then cut K."""
    op = "grouped_mm"
    if a.dtype != b.dtype or a.dtype not in _HALVES:
        raise RuntimeError(
            f"{op} needs operands of one dtype, {_either(_HALVES)}, but got {a.dtype} and {b.dtype}"
        )
    _check_companion(op, a, "b", b, _HALVES)
    _check_companion(op, a, "offs", offsets, (torch.int32, torch.int64))
    if b.dim() == 2:
        return (offsets.shape[0], a.shape[0], b.shape[1]), a.dtype
    if not may_equal(offsets.shape, b.shape[:1]):
        raise RuntimeError(
            f"{op} needs an offset for each of b's {b.shape[0]} matrices, "
            f"but offs has shape {tuple(offsets.shape)}"
        )
    return result_shape(op, a.shape, b.shape)[1:], a.dtype


def check_grouped_ranks(a: torch.Tensor, b: torch.Tensor) -> None:
    if a.dim() != 2 or b.dim() != 3:
        raise RuntimeError(
            "grouped_mm needs a of shape (M, K) and b of shape (G, K, N), "
            f"but got {tuple(a.shape)} and {tuple(b.shape)}"
        )


def _check_companion(
    op: str, a: torch.Tensor, name: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype]
) -> None:
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"{op} needs {name} to be {_either(dtypes)}, but got {tensor.dtype}")
    if tensor.device != a.device:
        raise RuntimeError(f"{op} has a on {a.device}, but {name} is on {tensor.device}")


def _either(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(map(str, dtypes))


def _check_fusion(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    fusion: Fusion,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.dtype:
    """Returns the result's dtype, which a residual may widen."""
    for name, value in (("alpha", fusion.alpha), ("beta", fusion.beta)):
        if isinstance(value, complex) and not a.is_complex():
            raise RuntimeError(f"{op} on {a.dtype} operands needs a real {name}, but got {value}")
    own = (a.dtype,) if dtype == a.dtype else (a.dtype, dtype)
    mixed = (torch.float32,) if a.dtype in _HALVES else _HALVES if a.dtype == torch.float32 else ()
    _, b_name, _, *term_names = names(op)
    for role, name, term in zip(Fusion._fields, term_names, fusion.terms, strict=False):
        if term is None:
            continue
        allowed = (a.dtype, *mixed) if role == "residual" else (a.dtype,) if role == "up" else own
        if term.dtype not in allowed:
            raise RuntimeError(
                f"{op} on {a.dtype} operands needs {name} to be {_either(allowed)}, "
                f"but got {term.dtype}"
            )
        if term.device != a.device:
            raise RuntimeError(f"{op} has operands on {a.device}, but {name} is on {term.device}")
        if role == "up":
            if not may_equal(term.shape, b.shape):
                raise RuntimeError(
                    f"{op} needs {b_name} and {name} of one shape, "
                    f"but got {tuple(b.shape)} and {tuple(term.shape)}"
                )
        elif not _broadcasts(term.shape, shape):
            raise RuntimeError(
                f"{op} gives shape {tuple(shape)} here, "
                f"to which {name} of shape {tuple(term.shape)} does not broadcast"
            )
    widens = fusion.residual is not None and fusion.residual.dtype == torch.float32
    return torch.float32 if widens else dtype


def _broadcasts(sizes: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(sizes[::-1], shape[::-1], strict=False)
    clashes = (surely(size != full) and not surely(size == 1) for size, full in pairs)
    return len(sizes) <= len(shape) and not any(clashes)
