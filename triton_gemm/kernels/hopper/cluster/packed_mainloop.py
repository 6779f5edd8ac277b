"""The main loop for a quantised weight, which is unpacked in registers.

wgmma can take its 64-row operand from registers, so the weight is that operand, and the tokens lie
along the width. A thread holds two rows, eight apart. For each 16 elements of K it needs a
fragment of four registers, with a pair of 16-bit values in each.

A step goes in chunks, and there are registers for two: one is unpacked while the tensor cores read
the other. The conversions are those of Kim et al., "Who Says Elephants Can't Run" (2022), and the
use of wgmma's register operand is Machete's.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.formats.packed import DEPTH, PANEL, PIECE_BYTES
from triton_gemm.kernels.hopper.cluster import geometry, instructions, memory
from triton_gemm.kernels.hopper.cluster.instructions import Inputs
from triton_gemm.kernels.hopper.cluster.subtiles import ROWS, Thread
from triton_gemm.kernels.hopper.cluster.traits import ClusterTraits
from triton_gemm.kernels.packed import PackingTraits

INPUTS = ("codes", "scales", "zeros")  # as `addresses` gives them
_WGMMAS = DEPTH // 16  # in a step
_PIECE_BYTES = gl.constexpr(PIECE_BYTES)
_IN_PTX = {tl.bfloat16: "bf16", tl.float16: "f16", tl.float32: "f32"}
# 128 in bf16 and 1024 in fp16, twice. Their mantissas count in ones, so OR adds a small integer.
_UNITS = {"bf16": 0x43004300, "f16": 0x64006400}
_AND_OR = 0xEA  # lop3's table for (a & b) | c

_REGISTERS = """
    .reg .b32 fragment<32>, word<16>, scale<8>, zero<8>, codes, scales, zeros, x, y;
    .reg .b16 half;
    .reg .f32 wide;
"""

# Each step starts with its first chunk unpacked. No wgmma may be running at the branch: ptxas would
# then keep that chunk's registers apart for every width, run out of them, and serialise.
_LOOP = """
WIDTH_{this_width}:
    .pragma "nounroll";
    mad.lo.u32 b_low, stage, {stage_size}, {b};
    mad.lo.u32 in_use, stage, 8, {empty};
    {chunks}
    {next_step}
    @!goes_on bra.uni READY_{this_width};
    {wait}
READY_{this_width}:
    {first_chunk}
    wgmma.wait_group.sync.aligned 0;
    @releases mbarrier.arrive.shared::cluster.b64 _, [in_use];
    @goes_on bra.uni WIDTH_{this_width};
    bra.uni DONE;
"""


@gluon.jit
def addresses(thread: Thread, traits: gl.constexpr) -> gl.tuple:
    """Of the codes, the scale and the zero point of the thread's first row, in stage 0."""
    packing: gl.constexpr = traits.packing
    block, row = memory.at(memory.DATA), thread.lane >> 2
    if traits.has_gate:
        row += thread.consumer * (ROWS // 2) + thread.warp * 8
    else:
        block, row = block + thread.consumer * packing.block_bytes, row + thread.warp * 16
    codes = block + row * _PIECE_BYTES + (thread.lane & 3) * 16
    scale = block + packing.scales_at + row * (packing.scale_dtype.primitive_bitwidth // 8)
    return codes, scale, block + packing.zeros_at + row


def prologue(inputs: Inputs, traits: ClusterTraits) -> str:
    return _REGISTERS + instructions.wait_until_full(inputs) + _first_chunk(inputs, traits)


def loop(width: int, inputs: Inputs, traits: ClusterTraits) -> str:
    """After the last step it unpacks whatever the next stage holds, and does not use that."""

    def wgmma(number: int) -> str:
        box, k_bytes = divmod(number * instructions.DEPTH_BYTES, geometry.ROW_BYTES)
        b = instructions.descriptor("b", box * width * geometry.ROW_BYTES, k_bytes, False)
        fragment = "{" + ", ".join(_fragment(number, traits)) + "}"
        return b + instructions.wgmma(width, 0, fragment, number == 0, traits)

    chunks = ""
    for first in range(0, _WGMMAS, traits.chunk):
        chunks += _unpack(first, traits) if first else ""
        chunks += instructions.as_a_group("".join(map(wgmma, range(first, first + traits.chunk))))
        chunks += "wgmma.wait_group.sync.aligned 1;" if first else ""  # frees the other registers
    return _LOOP.format(
        this_width=width, chunks=chunks, next_step=instructions.next_step(inputs),
        wait=instructions.wait_until_full(inputs), first_chunk=_first_chunk(inputs, traits),
        **inputs,
    )  # fmt: skip


def _first_chunk(inputs: Inputs, traits: ClusterTraits) -> str:
    text = f"mul.lo.u32 low, stage, {inputs['stage_size']};"
    text += "".join(f"mad.lo.u32 {name}, low, 16, {inputs[name]};" for name in INPUTS)
    return text + _loads(traits) + _unpack(0, traits)


def _loads(traits: ClusterTraits) -> str:
    """Reads the thread's two rows from the stage."""
    packing, text = _packing(traits), ""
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
            text += _scale(f"scale{number}", f"[scales+{place}]", packing)
            if packing.codes == "int4":
                text += f"ld.shared.u8 x, [zeros+{group * PANEL + offset(row, 1)}];"
                text += f"mad.lo.u32 zero{number}, x, 0x10001, {_UNITS[_IN_PTX[packing.dtype]]};\n"
    return text


def _fragment(wgmma: int, traits: ClusterTraits) -> list[str]:
    """The registers that this wgmma of a step reads: a pair of each row, and then the next."""
    return [f"fragment{wgmma % (2 * traits.chunk) * 4 + i}" for i in range(4)]


def _unpack(first: int, traits: ClusterTraits) -> str:
    """The chunk that starts with this wgmma."""
    return "".join(
        _pair(target, i % 2, 2 * wgmma + i // 2, _packing(traits))
        for wgmma in range(first, first + traits.chunk)
        for i, target in enumerate(_fragment(wgmma, traits))
    )


def _pair(target: str, row: int, pair: int, packing: PackingTraits) -> str:
    """Every value is exact until the scale multiplies it."""
    kind, (word, place) = _IN_PTX[packing.dtype], divmod(pair, 16 // packing.bits)
    number, units = 2 * (pair * packing.groups // (2 * _WGMMAS)) + row, _UNITS[kind]
    text = f"shr.b32 x, {_word(row, word)}, {place * packing.bits};"
    if packing.codes == "int4":
        text += f"lop3.b32 x, x, 0x000F000F, {units}, {_AND_OR};"
        text += f"sub.rn.{kind}x2 x, x, zero{number};"
    elif packing.codes == "int8":  # bf16 has room for 7 bits, so the sign bit's 128 goes apart
        text += f"lop3.b32 y, x, 0x00800080, {units}, {_AND_OR};"
        text += f"lop3.b32 x, x, 0x007F007F, {units}, {_AND_OR};"
        text += f"sub.rn.{kind}x2 x, x, y;"
    else:  # the sign moves to the top, and the rest to the low end of the wider exponent
        shift = 7 if kind == "f16" else 4
        text = f"shl.b32 x, {_word(row, word)}, {8 - 8 * place};"
        text += f"and.b32 y, x, 0x80008000; shr.b32 x, x, {8 - shift};"
        text += f"lop3.b32 x, x, {0x007F007F << shift}, y, {_AND_OR};"
        if kind == "bf16":  # times 2^112, for the difference between its bias and fp16's
            text += "mov.b32 y, 0x77807780; mul.rn.bf16x2 x, x, y;"
    return f"{text}mul.rn.{kind}x2 {target}, x, scale{number};\n"


def _scale(target: str, address: str, packing: PackingTraits) -> str:
    """Twice in one register, in the activations' dtype."""
    stored, wanted = _IN_PTX[packing.scale_dtype], _IN_PTX[packing.dtype]
    if stored == wanted:
        return f"ld.shared.b16 half, {address}; mov.b32 {target}, {{half, half}};"
    if stored == "f32":
        text = f"ld.shared.f32 wide, {address};"
    else:
        text = f"ld.shared.b16 half, {address}; cvt.f32.{stored} wide, half;"
    return f"{text}cvt.rn.{wanted}x2.f32 {target}, wide, wide;"


def _word(row: int, number: int) -> str:
    return f"word{8 * row + number}"


def _packing(traits: ClusterTraits) -> PackingTraits:
    assert traits.packing is not None
    return traits.packing
