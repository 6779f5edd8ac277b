"""Scales a subtile and runs the epilogue on it, with inputs that came during the main loop."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.epilogue import Place, evaluate, evaluate_block, load_input, store_outputs
from triton_gemm.kernels.hopper.cluster import ptx, subtiles
from triton_gemm.kernels.hopper.cluster.subtiles import ROWS, Thread
from triton_gemm.kernels.hopper.gluon.blocks import compute_now
from triton_gemm.kernels.scales import apply_scale, load_scales

_FROM_LANE = gl.constexpr("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;")
# A thread's four accumulators of 8 columns are two of a row, and two of the row eight below.
_BOTH_ROWS = gl.constexpr("".join(f"mov.f32 ${i}, ${8 + i // 4 * 2 + i % 2};" for i in range(8)))
_FLOATS = gl.constexpr((gl.float32, gl.float32))


class Inputs(NamedTuple):
    """What a tile's epilogue reads."""

    args: Any  # `EpilogueArguments`
    corner: Any  # of the consumer's part of the tile
    width: Any
    biases: Any  # for each block of rows, the values of the inputs that run along wgmma's rows
    row_scales: Any  # for each block of rows
    col_scales: Any  # for each 32 columns; a lane holds one, which takes an eighth of the registers


@gluon.jit
def prefetch(
    corner: gl.tuple, width: gl.tensor, thread: Thread, scales: gl.tuple,
    args: gl.tuple, epilogue: gl.constexpr, traits: gl.constexpr,
) -> Inputs:  # fmt: skip
    biases, row_scales, col_scales = (), (), ()
    for block in gl.static_range(gl.constexpr(traits.blocks)):
        rows, values = _rows(corner[0] + block * ROWS, epilogue, traits), ()
        for i in gl.static_range(len(args.inputs)):
            place = Place((), rows, corner[1], gl.to_tensor(True))
            values += (load_input(args, i, epilogue, place) if _is_bias(epilogue, i) else 0,)
        biases += (values,)
        if len(scales) > 0:
            row_scales += (load_scales(scales[0], rows, traits.scaling.a_rows, 0),)
    if len(scales) > 0:
        for j in gl.static_range(gl.constexpr(traits.across)):
            col = corner[1] + j * traits.subtile_n + thread.lane
            col_scales += (load_scales(scales[1], col, traits.scaling.b_rows, 0),)
    return Inputs(args, corner, width, biases, row_scales, col_scales)


@gluon.jit
def starting_sums(inputs: Inputs, epilogue: gl.constexpr, traits: gl.constexpr) -> gl.tuple:
    """A float32 addend, as the accumulators' first values, or nothing.

    All its loads are then in flight at once. The epilogue has the registers for only a few.
    """
    sums = ()
    if traits.starts_from_addend:
        for block in gl.static_range(gl.constexpr(traits.blocks)):
            for j in gl.static_range(gl.constexpr(traits.across)):
                place = place_of(block, j, inputs, epilogue, traits)
                sums += (load_input(inputs.args, 0, epilogue, place),)
    return sums


@gluon.jit
def after_the_mainloop(inputs: Inputs) -> Inputs:
    """Or addresses would be computed before the main loop, which has no registers for them."""
    corner, width = [compute_now(x) for x in inputs.corner], compute_now(inputs.width)
    return Inputs(inputs.args, corner, width, inputs.biases, inputs.row_scales, inputs.col_scales)


@gluon.jit
def finish(
    total: gl.tensor, block: gl.constexpr, j: gl.tensor, inputs: Inputs,
    epilogue: gl.constexpr, traits: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The results of subtile `j` of a block, not yet rounded."""
    if traits.starts_from_addend:
        return total
    else:
        return _run(total, block, j, inputs, epilogue, traits)


@gluon.jit
def _run(
    total: gl.tensor, block: gl.constexpr, j: gl.tensor, inputs: Inputs,
    epilogue: gl.constexpr, traits: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    if len(inputs.col_scales) > 0:
        held = inputs.col_scales[0]
        for i in gl.static_range(1, len(inputs.col_scales)):  # a register cannot be indexed
            held = gl.where(j == i, inputs.col_scales[i], held)
        lanes = subtiles.own_cols(traits)
        of_cols = gl.inline_asm_elementwise(
            _FROM_LANE, "=f,f,r", (held, lanes), held.dtype, False, 1
        )
        total = apply_scale(total, inputs.row_scales[block] * of_cols[None, :])
    totals = (total,)
    if epilogue.products == 2:
        constraints: gl.constexpr = ptx.repeated("8f", "4f")
        totals = gl.inline_asm_elementwise(_BOTH_ROWS, constraints, totals, _FLOATS, True, 4)
    place, values = place_of(block, j, inputs, epilogue, traits), ()
    for i in gl.static_range(len(inputs.args.inputs)):
        if _is_bias(epilogue, i):
            values += (inputs.biases[block][i],)
        else:
            values += (load_input(inputs.args, i, epilogue, place),)
    if epilogue.is_by_blocks:
        first_col = inputs.corner[1] + j * traits.subtile_n
        return evaluate_block(totals, values, inputs.args, epilogue, place, first_col)
    else:
        results = evaluate(totals, values, inputs.args, epilogue)
        store_outputs(results, inputs.args, place)
        return results[0]


@gluon.jit
def place_of(
    block: gl.constexpr, j: gl.tensor, inputs: Inputs, epilogue: gl.constexpr, traits: gl.constexpr
) -> Place:
    cols = j * traits.subtile_n + subtiles.own_cols(traits)[None, :]
    mask = gl.to_tensor(True) if epilogue.is_by_blocks else cols < inputs.width  # whole subtiles
    if epilogue.products == 2:  # both of a thread's rows have the same results
        mask = mask & (subtiles.rows_from(gl.to_tensor(0), traits) & 8 == 0)
    rows = _rows(inputs.corner[0] + block * ROWS, epilogue, traits)
    return Place((), rows, inputs.corner[1] + cols, mask)


@gluon.jit
def _rows(first: gl.tensor, epilogue: gl.constexpr, traits: gl.constexpr) -> gl.tensor:
    """Of the result. With a gate, a warp's 16 rows are 8 of one weight and the same 8 of the other.

    Both products of a result are then in one thread.
    """
    if epilogue.products == 2:
        own = subtiles.rows_from(gl.to_tensor(0), traits)
        return (first >> 1) + (own >> 4 << 3) + (own & 7)
    else:
        return subtiles.rows_from(first, traits)


@gluon.constexpr_function
def _is_bias(epilogue: gl.constexpr, i: int) -> bool:
    return epilogue.forms[i] == "column"
