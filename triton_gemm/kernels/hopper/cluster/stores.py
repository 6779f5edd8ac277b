"""Stores a consumer's subtiles: by TMA through shared memory, or straight from the registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from triton_gemm.kernels.addressing import Strided, inside, pointers_at
from triton_gemm.kernels.epilogue import store
from triton_gemm.kernels.hopper.cluster import geometry, memory, ptx, subtiles
from triton_gemm.kernels.hopper.cluster.epilogue import Inputs, after_the_mainloop, finish, place_of
from triton_gemm.kernels.hopper.cluster.memory import BUFFER_BYTES
from triton_gemm.kernels.hopper.cluster.scheduler import Schedule
from triton_gemm.kernels.hopper.cluster.subtiles import ROWS, Thread
from triton_gemm.kernels.hopper.gluon.blocks import compute_now

_COLS = gl.constexpr(geometry.SUBTILE_N)  # of every subtile that TMA stores


@gluon.jit
def store_tile(
    totals: gl.tuple, inputs: Inputs, corner: gl.tuple, half: gl.tensor, thread: Thread,
    schedule: Schedule, epilogue: gl.constexpr, traits: gl.constexpr, name: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fills `half` of the buffers while TMA drains the other. Returns the half that is next.

    Each buffer of a half is stored by another warp, so that no warp holds up the rest for long.
    """
    # Or what follows from these would be computed before the main loop, which has no registers.
    batch, inputs = compute_now(schedule.buffers >> 1), after_the_mainloop(inputs)
    width = inputs.width
    thread = Thread(thread.consumer, thread.warp, compute_now(thread.lane))
    count = (width + (_COLS - 1)) // _COLS * traits.blocks
    after_stages = memory.at(memory.DATA + schedule.stages * schedule.stage_bytes)
    buffers = after_stages + thread.consumer * schedule.buffers * BUFFER_BYTES
    for j in gl.static_range(gl.constexpr(traits.across)):
        if j * traits.subtile_n < width:
            for block in gl.static_range(gl.constexpr(traits.blocks)):
                total = totals[block * traits.across + j]
                pieces = subtiles.in_pieces(
                    finish(total, block, j, inputs, epilogue, traits), _COLS
                )
                for i in gl.static_range(len(pieces)):
                    number = gl.to_tensor((j * traits.blocks + block) * len(pieces) + i)
                    first, slot = buffers + half * batch * BUFFER_BYTES, number & (batch - 1)
                    to_shared(pieces[i], number, first + slot * BUFFER_BYTES, thread, width, traits)
                    if slot == batch - 1 or number == count - 1:
                        hopper.fence_async_shared()
                        ptx.wait_for_stores()  # so that the other half is free after the barrier
                        subtiles.sync_consumer(thread)
                        if thread.warp <= slot:
                            mine = number - slot + thread.warp
                            buffer = first + thread.warp * BUFFER_BYTES
                            to_global(mine, buffer, corner, width, traits, name)
                        half ^= 1
    return half


@gluon.jit
def store_tile_from_registers(
    totals: gl.tuple, inputs: Inputs, out: Strided, epilogue: gl.constexpr, traits: gl.constexpr
) -> None:
    """wgmma's rows are contiguous in `out`, so eight lanes write 16 or 32 bytes side by side."""
    inputs = after_the_mainloop(inputs)
    for j in gl.static_range(gl.constexpr(traits.across)):
        if j * traits.subtile_n < inputs.width:
            for block in gl.static_range(gl.constexpr(traits.blocks)):
                total = totals[block * traits.across + j]
                result = finish(total, block, j, inputs, epilogue, traits)
                from_registers(out, result, block, j, inputs, epilogue, traits)


@gluon.jit
def from_registers(
    out: Strided, result: gl.tensor, block: gl.constexpr, j: gl.tensor, inputs: Inputs,
    epilogue: gl.constexpr, traits: gl.constexpr,
) -> None:  # fmt: skip
    """L2 does any adding, so no SM waits for out. One tile has each element, so sums repeat."""
    place, m, n = place_of(block, j, inputs, epilogue, traits), out[1][0], out[1][1]
    if not epilogue.adds_to_out:
        store(out, result, place)
    elif inputs.corner[0] + block * ROWS < m and inputs.corner[1] + j * traits.subtile_n < n:
        # ptxas would branch around each masked atomic. So those stay inside out, and add 0.
        result = gl.where(inside(out, place.rows, place.cols) & place.mask, result, 0.0)
        rows, cols = gl.minimum(place.rows, m - 1), gl.minimum(place.cols, n - 1)
        gl.atomic_add(pointers_at(out, (), rows, cols), result, sem="relaxed")


@gluon.jit
def to_shared(
    result: gl.tensor, number: gl.tensor, buffer: gl.tensor,
    thread: Thread, width: gl.tensor, traits: gl.constexpr,
) -> None:  # fmt: skip
    """Two stmatrix write a warp's 16 rows, 16 columns each. A lane addresses 16 bytes for each.

    TMA's swizzle flips the number of those 16 bytes within their row by the address's higher bits.
    """
    lane = thread.lane
    if traits.out_transposed:  # 32 rows of 128 bytes
        row, part = (lane >> 4) * 8 + (lane & 7), thread.warp * 2 + (lane >> 3 & 1)
        left = buffer + row * 128 + (part ^ (row & 7)) * 16
        right = left + 16 * 128
    else:  # 64 rows of 64 bytes, or of 32 at the end of a tile, where the right half goes unused
        row, part = thread.warp * 16 + (lane & 15), lane >> 4
        is_narrow = _is_narrow(number, width, traits)
        narrow = row * 32 + (part ^ (row >> 2 & 1)) * 16
        left = buffer + gl.where(is_narrow, narrow, row * 64 + (part ^ (row >> 1 & 3)) * 16)
        right = gl.where(is_narrow, left + ROWS * 32, left ^ 32)
    zeros = gl.zeros_like(result, dtype=gl.int32)
    operands = (result.to(traits.out_dtype), left + zeros, right + zeros)
    asm: gl.constexpr = _stmatrix(traits.out_transposed)
    gl.inline_asm_elementwise(asm, ptx.repeated("4r", "40r"), operands, gl.int8, False, 16)


@gluon.jit
def to_global(
    number: gl.tensor, buffer: gl.tensor, corner: gl.tuple,
    width: gl.tensor, traits: gl.constexpr, name: gl.constexpr,
) -> None:  # fmt: skip
    """For a whole warp. A narrow last subtile has its own descriptor, which ends with the tile."""
    if ptx.is_elected():
        out = descriptor(_is_narrow(number, width, traits), traits, name)
        row = corner[0] + (number >> _piece_bits(traits) & (traits.blocks - 1)) * ROWS
        col = corner[1] + _first_col(number, traits)
        if traits.out_transposed:
            ptx.store(out, row, col, buffer)
        else:
            ptx.store(out, col, row, buffer)


@gluon.jit
def descriptor(is_narrow: gl.tensor, traits: gl.constexpr, name: gl.constexpr) -> gl.tensor:
    whole = ptx.descriptor(name, traits.b_place + 1)
    return gl.where(is_narrow, ptx.descriptor(name, traits.b_place + 2), whole)


@gluon.jit
def _first_col(number: gl.tensor, traits: gl.constexpr) -> gl.tensor:
    """Subtiles are numbered down the consumer's one or two blocks, and then across.

    One of 64 columns leaves in two pieces, which have consecutive numbers.
    """
    bits: gl.constexpr = _piece_bits(traits)
    return (number >> (traits.blocks - 1 + bits)) * traits.subtile_n + (number & bits) * _COLS


@gluon.constexpr_function
def _piece_bits(traits: gl.constexpr) -> int:
    return int(traits.subtile_n > geometry.SUBTILE_N)


@gluon.jit
def _is_narrow(number: gl.tensor, width: gl.tensor, traits: gl.constexpr) -> gl.tensor:
    return width - _first_col(number, traits) < _COLS


@gluon.constexpr_function
def _stmatrix(transposed: bool) -> str:
    """After 4 unused results come 8 pairs of values, and then each address 16 times."""
    store = "stmatrix.sync.aligned.m8n8.x4" + ".trans" * transposed + ".shared.b16"
    return f"{store} [$12], {{$4, $5, $6, $7}}; {store} [$28], {{$8, $9, $10, $11}};"
