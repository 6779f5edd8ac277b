"""Cuts a consumer's sums into the strips that it stores, and gives each the epilogue.

A thread keeps the elements that wgmma gave it, so the epilogue needs no shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels import epilogue
from triton_gemm.kernels.addressing import pointers_at
from triton_gemm.kernels.arithmetic import halves


@gluon.jit
def cut(sums: gl.tuple, design: gl.constexpr) -> gl.tuple:
    """From left to right. Each strip is a tuple: its sums, and a gated product's second ones."""
    strips = ()
    for i in gl.static_range(len(sums)):
        strips += _cut(_ways(sums[i], design), design.strip_n)
    return strips


@gluon.jit
def finish(
    strip: gl.tuple,
    terms: gl.tuple,
    recipe: gl.constexpr,
    matrix: gl.tuple,
    corner: gl.tuple,
    dtype: gl.constexpr,
    width: gl.constexpr,
) -> gl.tensor:
    """The results, `width` columns at a time, since what is loaded needs registers too."""
    height: gl.constexpr = strip[0].shape[0]
    whole: gl.constexpr = strip[0].shape[1]
    if whole <= width:
        rows, cols = (
            _count(corner[0], strip[0], 0)[:, None],
            _count(corner[1], strip[0], 1)[None, :],
        )
        return epilogue.finish(strip, terms, recipe, matrix, rows, cols, True).to(dtype)
    else:
        parts, middle = _cut(strip, whole // 2), (corner[0], corner[1] + whole // 2)
        left = finish(parts[0], terms, recipe, matrix, corner, dtype, width)
        right = finish(parts[1], terms, recipe, matrix, middle, dtype, width)
        return gl.join(left, right).permute(0, 2, 1).reshape(height, whole)


@gluon.jit
def _ways(sums: gl.tensor, design: gl.constexpr) -> gl.tuple:
    """The sums alone, or a gated product's two halves."""
    if design.col_ways == 2:
        return halves(sums)
    elif design.row_ways == 2:  # each warp has rows of one half only
        paired: gl.constexpr = gl.BlockedLayout([1, 1, 2], [32, 1, 1], [1, 4, 1], [2, 0, 1])
        pairs = sums.reshape(2, design.out_rows, sums.shape[1]).permute(1, 2, 0)
        return gl.convert_layout(pairs, paired).split()
    else:
        return (sums,)


@gluon.jit
def _cut(ways: gl.tuple, width: gl.constexpr) -> gl.tuple:
    if ways[0].shape[1] <= width:
        return (ways,)
    else:
        pairs = [halves(way) for way in ways]
        return _cut([pair[0] for pair in pairs], width) + _cut([pair[1] for pair in pairs], width)


@gluon.jit
def _count(first: gl.tensor, strip: gl.tensor, dim: gl.constexpr) -> gl.tensor:
    """The strip's rows or columns. Strips start on multiples of 16, which widens accesses."""
    layout: gl.constexpr = gl.SliceLayout(1 - dim, strip.type.layout)
    return first // 16 * 16 + gl.arange(0, strip.shape[dim], layout)


@gluon.jit
def prefetch(
    terms: gl.tuple, recipe: gl.constexpr, matrix: gl.tuple, corner: gl.tuple, design: gl.constexpr
) -> None:
    """Have L2 fetch the tile's part of any whole matrix that is added, during the products."""
    if recipe.addend == "matrix":
        _prefetch(terms[0], matrix, corner, design)
    if recipe.residual == "matrix":
        _prefetch(terms[2], matrix, corner, design)


@gluon.jit
def _prefetch(term: gl.tuple, matrix: gl.tuple, corner: gl.tuple, design: gl.constexpr) -> None:
    _, sizes, _ = term
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1])
    rows = corner[0] + gl.arange(0, design.out_rows, gl.SliceLayout(1, layout))[:, None]
    line: gl.constexpr = 1024 // term[0].dtype.element_ty.primitive_bitwidth
    for col in gl.static_range(0, design.block_n // design.col_ways, line):
        place = gl.minimum(rows, sizes[0] - 1), gl.minimum(corner[1] + col, sizes[1] - 1)
        pointers = pointers_at(term, matrix, place[0], place[1])
        gl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1
        )
