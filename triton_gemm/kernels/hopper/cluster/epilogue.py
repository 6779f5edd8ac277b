"""Scales a subtile and runs the epilogue on it, with inputs that came during the main loop."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.epilogue import Place, evaluate, load_input
from triton_gemm.kernels.hopper.cluster import subtiles
from triton_gemm.kernels.hopper.cluster.subtiles import COLS, ROWS, Thread
from triton_gemm.kernels.scales import apply_scale, load_scales

_FROM_LANE = gl.constexpr("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;")


class Inputs(NamedTuple):
    """What a tile's epilogue reads."""

    args: Any  # `EpilogueArguments`
    biases: Any  # for each block of rows, the values of the epilogue's inputs
    row_scales: Any  # for each block of rows
    col_scales: Any  # for each 32 columns; a lane holds one, which takes an eighth of the registers


@gluon.jit
def prefetch(
    corner: gl.tuple, thread: Thread, scales: gl.tuple,
    args: gl.tuple, epilogue: gl.constexpr, traits: gl.constexpr,
) -> Inputs:  # fmt: skip
    biases, row_scales, col_scales = (), (), ()
    for block in gl.static_range(gl.constexpr(traits.blocks)):
        rows, values = subtiles.rows_from(corner[0] + block * ROWS), ()
        for i in gl.static_range(len(args.inputs)):
            values += (
                load_input(args, i, epilogue, Place((), rows, corner[1], gl.to_tensor(True))),
            )
        biases += (values,)
        if len(scales) > 0:
            row_scales += (load_scales(scales[0], rows, traits.scaling.a_rows, 0),)
    if len(scales) > 0:
        for j in gl.static_range(gl.constexpr(traits.across)):
            col = corner[1] + j * COLS + thread.lane
            col_scales += (load_scales(scales[1], col, traits.scaling.b_rows, 0),)
    return Inputs(args, biases, row_scales, col_scales)


@gluon.jit
def finish(
    total: gl.tensor, block: gl.constexpr, j: gl.tensor, inputs: Inputs, epilogue: gl.constexpr
) -> gl.tensor:
    """The results of subtile `j` of a block, not yet rounded."""
    if len(inputs.col_scales) > 0:
        held = inputs.col_scales[0]
        for i in gl.static_range(1, len(inputs.col_scales)):  # a register cannot be indexed
            held = gl.where(j == i, inputs.col_scales[i], held)
        lanes = gl.arange(0, COLS, gl.SliceLayout(0, total.type.layout))
        of_cols = gl.inline_asm_elementwise(
            _FROM_LANE, "=f,f,r", (held, lanes), held.dtype, False, 1
        )
        total = apply_scale(total, inputs.row_scales[block] * of_cols[None, :])
    return evaluate((total,), inputs.biases[block], inputs.args, epilogue)[0]
