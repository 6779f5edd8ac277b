"""The main loop for a quantised weight, which is unpacked in registers.

wgmma can take its 64-row operand from registers, so the weight is that operand, and the tokens lie
along the width. A thread holds two rows, eight apart. For each 16 elements of K it needs a
fragment of four registers, with a pair of 16-bit values in each.

A step goes in chunks, and there are registers for two: one is unpacked while the tensor cores read
the other. The method is that of CUTLASS's mixed-input GEMM, and of Machete.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.formats.packed import DEPTH, PANEL, PIECE_BYTES
from triton_gemm.kernels.hopper.cluster import geometry, instructions, memory, unpacking
from triton_gemm.kernels.hopper.cluster.instructions import Inputs
from triton_gemm.kernels.hopper.cluster.subtiles import ROWS, Thread
from triton_gemm.kernels.hopper.cluster.traits import ClusterTraits
from triton_gemm.kernels.packed import PackingTraits

_ADDRESSES = ("codes", "scales", "zeros")
INPUTS = (*_ADDRESSES, "stage_bytes")
_WGMMAS = DEPTH // 16  # in a step
_PIECE_BYTES = gl.constexpr(PIECE_BYTES)
_REGISTERS = ".reg .b32 fragment<32>, offset, codes, scales, zeros;"

# Each step starts with its first chunk unpacked. No wgmma may be running at the branch back to the
# top: ptxas would keep that chunk's registers apart for every width, run out, and serialise.
_LOOP = """
WIDTH_{this_width}:
    .pragma "nounroll";
    mad.lo.u32 b_low, stage, {stage_size}, {b};
    mad.lo.u32 in_use, stage, 8, {empty};
    {earlier_chunks}
    {next_step}
    @!goes_on bra.uni FULL_{this_width};
    {wait}
FULL_{this_width}:
    {unpack_last}
    {loads}
    {multiply_last}
    @!goes_on bra.uni UNPACKED_{this_width};
    {unpack_first}
UNPACKED_{this_width}:
    wgmma.wait_group.sync.aligned 0;
    @releases mbarrier.arrive.shared::cluster.b64 _, [in_use];
    @goes_on bra.uni WIDTH_{this_width};
    bra.uni DONE;
"""


@gluon.jit
def operands(thread: Thread, stage_bytes: gl.tensor, traits: gl.constexpr) -> gl.tuple:
    """`INPUTS`. The addresses are those of the thread's first row, in stage 0."""
    packing: gl.constexpr = traits.packing
    block, row = memory.at(memory.DATA), thread.lane >> 2
    if traits.has_gate:
        row += thread.consumer * (ROWS // 2) + thread.warp * 8
    else:
        block, row = block + thread.consumer * packing.block_bytes, row + thread.warp * 16
    codes = block + row * _PIECE_BYTES + (thread.lane & 3) * 16
    scale = block + packing.scales_at + row * (packing.scale_dtype.primitive_bitwidth // 8)
    return codes, scale, block + packing.zeros_at + row, stage_bytes


def prologue(inputs: Inputs, traits: ClusterTraits) -> str:
    first = instructions.wait_until_full(inputs) + _loads(inputs, traits) + _unpack(0, traits)
    return _REGISTERS + unpacking.REGISTERS + first


def loop(width: int, inputs: Inputs, traits: ClusterTraits) -> str:
    """The next step's loads go before the last chunk's wgmmas, which hide their latency.

    After the last step they read whatever the next stage holds, and nothing uses that.
    """

    def wgmma(number: int) -> str:
        box, k_bytes = divmod(number * instructions.DEPTH_BYTES, geometry.ROW_BYTES)
        b = instructions.descriptor("b", box * width * geometry.ROW_BYTES, k_bytes, False)
        fragment = "{" + ", ".join(_fragment(number, traits)) + "}"
        return b + instructions.wgmma(width, 0, fragment, False, traits)

    def multiply(first: int) -> str:
        """Then the chunk before has ended, and its registers are free."""
        group = instructions.as_a_group("".join(map(wgmma, range(first, first + traits.chunk))))
        return group + "wgmma.wait_group.sync.aligned 1;" * (first > 0)

    *middle, last = range(traits.chunk, _WGMMAS, traits.chunk)
    return _LOOP.format(
        this_width=width,
        earlier_chunks=multiply(0) + "".join(_unpack(x, traits) + multiply(x) for x in middle),
        next_step=instructions.next_step(inputs),
        wait=instructions.wait_until_full(inputs),
        unpack_last=_unpack(last, traits),
        loads=_loads(inputs, traits),
        multiply_last=multiply(last),
        unpack_first=_unpack(0, traits),
        **inputs,
    )


def _loads(inputs: Inputs, traits: ClusterTraits) -> str:
    """Reads the thread's two rows from the stage."""
    packing = _packing(traits)
    text = f"mul.lo.u32 offset, stage, {inputs['stage_bytes']};"
    text += "".join(f"add.u32 {name}, {inputs[name]}, offset;" for name in _ADDRESSES)
    scale_bytes = packing.scale_dtype.primitive_bitwidth // 8

    def offset(row: int, element_bytes: int) -> int:
        """With a gate, the second row is the same row of the second weight."""
        return row * (packing.block_bytes if traits.has_gate else 8 * element_bytes)

    for piece in range(packing.pieces):
        for row in range(2):
            words = ", ".join(_word(row, 4 * piece + i) for i in range(4))
            place = piece * PANEL * PIECE_BYTES + offset(row, PIECE_BYTES)
            text += f"ld.shared.v4.b32 {{{words}}}, [codes+{place}];\n"
    for group in range(packing.groups):
        for row in range(2):
            number, place = 2 * group + row, group * PANEL * scale_bytes + offset(row, scale_bytes)
            text += unpacking.load_scale(number, f"[scales+{place}]", packing)
            if packing.codes == "int4":
                text += unpacking.load_zero(number, f"[zeros+{group * PANEL + offset(row, 1)}]")
    return text


def _fragment(wgmma: int, traits: ClusterTraits) -> list[str]:
    """The registers that this wgmma of a step reads: a pair of each row, and then the next."""
    return [f"fragment{wgmma % (2 * traits.chunk) * 4 + i}" for i in range(4)]


def _unpack(first: int, traits: ClusterTraits) -> str:
    """The chunk that starts with this wgmma."""
    packing, text = _packing(traits), ""
    for wgmma in range(first, first + traits.chunk):
        group, within = divmod(wgmma, _WGMMAS // packing.groups)
        if within == 0:
            text += "".join(unpacking.prepare(2 * group + row, packing) for row in range(2))
        for i, target in enumerate(_fragment(wgmma, traits)):
            row, (word, place) = i % 2, divmod(2 * wgmma + i // 2, 16 // packing.bits)
            text += unpacking.pair(target, _word(row, word), place, 2 * group + row, packing)
    return text


def _word(row: int, number: int) -> str:
    return f"word{8 * row + number}"


def _packing(traits: ClusterTraits) -> PackingTraits:
    assert traits.packing is not None
    return traits.packing
