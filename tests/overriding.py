"""What the tests of `tg.enable()` share."""

import warnings

import torch

import triton_gemm as tg
from triton_gemm.tuning import baseline_formula


def take_all(replace=setattr):
    """As the interpreter does. On a GPU, small products would be left to torch."""
    answers = dict.fromkeys(["is_small_batch", "is_outer_product", "is_short_adapter"], False)
    for name, answer in (answers | {"is_measured": True, "wins": True}).items():
        replace(baseline_formula, name, lambda *_, answer=answer: answer)


def reasons():
    return {row.why_left for row in tg.summary().rows}


def is_cublass_fault(seen):
    """torch accepted the call, but passed on strides that cuBLAS refuses. We compute it."""
    return "CUBLAS_STATUS_INVALID_VALUE" in str(seen)


def outcome(drawn):
    """All that a caller can see of a call: its result's values, and everything else."""
    tensors = [x for x in (*drawn.args, *drawn.kwargs.values()) if torch.is_tensor(x)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = drawn()
        except (RuntimeError, ValueError, IndexError) as error:
            return None, (type(error), str(error).partition("\n")[0])
    said = [str(warning.message) for warning in caught if "resized" in str(warning.message)]
    layout = result.shape, result.stride(), result.dtype, result.storage_offset()
    return result, (layout, [(x is result, x._version) for x in tensors], said)
