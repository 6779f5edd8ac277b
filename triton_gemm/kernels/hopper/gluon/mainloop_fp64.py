"""The main loop for float64, which wgmma lacks: each warp multiplies from registers.

Hopper reaches its float64 rate only with instructions of 16 rows, and from 3.8 on Triton emits
those of 8. So the instruction is written out. Its accumulator has wgmma's layout, so all that
follows the loop is shared.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from triton_gemm.kernels.arithmetic import halves
from triton_gemm.kernels.hopper.gluon import blocks
from triton_gemm.kernels.hopper.gluon.arguments import Work
from triton_gemm.kernels.hopper.gluon.pipeline import Pipeline, a_block, release, wait_until_full

# Four elements each of the new accumulator, a, b and the old one, in the order of `_multiply_add`.
_MMA = gl.constexpr(
    "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
    " {$0, $1, $2, $3}, {$4, $6, $5, $7}, {$8, $9}, {$12, $13, $14, $15};"
)
_OPERANDS = gl.constexpr(",".join(["=d"] * 4 + ["d"] * 12))
_DEPTH = gl.constexpr(8)


@gluon.jit
def multiply(
    pipeline: Pipeline, position: gl.tensor, work: Work,
    args: gl.tuple, traits: gl.constexpr, consumer: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    gl.static_assert(len(traits.widths) == 1, "a float64 tile must be a power of two wide")
    (acc,) = blocks.zero_accumulators(traits)
    # A thread may take any elements of K, if it takes the same from a and b. Runs of this
    # length avoid bank conflicts in b's swizzled block, which every warp reads whole.
    run: gl.constexpr = 4 if traits.mma.b_transposed else 2
    for step in range(work.last_step - work.first_step):
        stage = wait_until_full(pipeline, position + step, traits)
        a = blocks.as_matrix(a_block(pipeline, stage, consumer, traits), traits.mma.a_transposed)
        b = blocks.as_matrix(pipeline.b[0].index(stage), not traits.mma.b_transposed)
        acc = _multiply_add(_load(a, run, True), _load(b, run, False), acc)
        # Reads can queue behind the other consumer's stores for so long that TMA would overtake
        # them. No barrier orders the two.
        hopper.fence_async_shared()
        release(pipeline, position + step, True, traits)
    return (acc,)


@gluon.jit
def _load(block: gl.shared_memory_descriptor, run: gl.constexpr, is_a: gl.constexpr) -> gl.tensor:
    """Rows by depth, with K reordered so that four lanes hold two each of every 8 elements."""
    rows: gl.constexpr = block.shape[0]
    depth: gl.constexpr = block.shape[1]
    values = block.load(_fragments(rows, depth, run, is_a))
    values = values.reshape(rows, depth // (4 * run), 4, run // 2, 2)
    return values.permute(0, 1, 3, 2, 4).reshape(rows, depth)


@gluon.constexpr_function
def _fragments(rows: int, depth: int, run: int, is_a: bool) -> gl.DistributedLinearLayout:
    """A warp's lanes take 8 rows by 4 runs. Each warp has 16 rows of a."""
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    along = [[0, 1 << bit] for bit in range(depth.bit_length() - 1)]
    lanes = [[0, run], [0, 2 * run], *down[:3]]
    warps = down[4:6] if is_a else [[0, 0], [0, 0]]
    registers = [basis for basis in along + down if basis not in lanes + warps]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, depth])


@gluon.jit
def _multiply_add(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Inline assembly works element by element, so a and b are spread to the shape of `acc`.

    In each 8x8 block of that, a thread then finds its own fragments. Nothing moves.
    """
    if a.shape[1] > _DEPTH:
        a_halves, b_halves = halves(a), halves(b)
        acc = _multiply_add(a_halves[0], b_halves[0], acc)
        return _multiply_add(a_halves[1], b_halves[1], acc)
    else:
        grid = acc.reshape(acc.shape[0] // 8, 8, acc.shape[1] // 8, 8)
        a = _spread(a.reshape(grid.shape[0], 8, _DEPTH), 2, grid, acc)
        b = _spread(b.reshape(grid.shape[2], 8, _DEPTH).permute(1, 0, 2), 0, grid, acc)
        return gl.inline_asm_elementwise(_MMA, _OPERANDS, [a, b, acc], gl.float64, True, 4)


@gluon.jit
def _spread(values: gl.tensor, dim: gl.constexpr, grid: gl.tensor, acc: gl.tensor) -> gl.tensor:
    values = gl.convert_layout(values, gl.SliceLayout(dim, grid.type.layout), assert_trivial=True)
    values, _ = gl.broadcast(gl.expand_dims(values, dim), grid)
    return gl.convert_layout(values.reshape(acc.shape), acc.type.layout, assert_trivial=True)
