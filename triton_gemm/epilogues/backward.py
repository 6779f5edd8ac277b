"""The backward functions of the built-in epilogues, as programs."""

import functools

from triton_gemm.epilogues.description import Epilogue
from triton_gemm.epilogues.program import PRODUCT, Program, Step, epilogue_of


@functools.cache
def of_builtin(activation: str | None, is_gated: bool) -> Epilogue:
    """It takes the pre-activations and then the result's gradient, and gives their gradients."""
    steps: tuple[Step, ...]
    if not is_gated:
        return epilogue_of(Program(((f"{activation}_backward", "x0", PRODUCT),), 1, 0, ("t0",)))
    if activation is None:
        steps = ("mul", "x1", "x0"), ("mul", "x1", PRODUCT)
        return epilogue_of(Program(steps, 2, 0, ("t0", "t1")))
    steps = (
        ("mul", "x1", "x0"), (f"{activation}_backward", "t0", PRODUCT),
        (activation, PRODUCT), ("mul", "x1", "t2"),
    )  # fmt: skip
    return epilogue_of(Program(steps, 2, 0, ("t1", "t3")))
