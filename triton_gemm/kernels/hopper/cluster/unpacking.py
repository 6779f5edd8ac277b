"""The PTX that turns a quantised weight's codes into pairs of 16-bit values.

Unpacking limits a narrow tile's speed, so every instruction counts. A pair of int4 takes 3.25: a
mask, a multiply-add that takes off the zero point, and a multiply by the scale, with one shift for
four pairs. Every value is exact until the scale multiplies it. The codes need no conversion:

    fp16   1024's mantissa counts in ones, so OR adds a byte to it (Kim et al., "Who Says
           Elephants Can't Run", 2022).
    bf16   Its mantissa has only 7 bits. But its smallest numbers are evenly spaced, so a bare
           byte n is worth n / 2^133. Times 2^127 that is n / 64, and the scale makes that up.
"""

import triton.language as tl

from triton_gemm.kernels.packed import PackingTraits

REGISTERS = """
    .reg .b32 word<16>, scale<8>, zero<16>, x, y;
    .reg .b16 half_scale<8>, half_zero<8>;
    .reg .f32 wide_scale<8>;
"""
_IN_PTX = {tl.bfloat16: "bf16", tl.float16: "f16", tl.float32: "f32"}
_SIGNS = 0x80008000
_AND_OR = 0xEA  # lop3's table for (a & b) | c


def load_scale(number: int, address: str, packing: PackingTraits) -> str:
    if packing.scale_dtype == tl.float32:
        return f"ld.shared.f32 wide_scale{number}, {address};"
    return f"ld.shared.b16 half_scale{number}, {address};"


def load_zero(number: int, address: str) -> str:
    return f"ld.shared.u8 half_zero{number}, {address};"


def prepare(number: int, packing: PackingTraits) -> str:
    """From a scale and a zero point as they were loaded, to the operands that `pair` uses."""
    stored, kind = _IN_PTX[packing.scale_dtype], _IN_PTX[packing.dtype]
    scale, half, wide = (f"{name}{number}" for name in ("scale", "half_scale", "wide_scale"))
    if stored == kind:
        text = f"mov.b32 {scale}, {{{half}, {half}}};"
    else:
        text = f"cvt.f32.{stored} {wide}, {half};" * (stored != "f32")
        text += f"cvt.rn.{kind}x2.f32 {scale}, {wide}, {wide};"
    if packing.codes == "fp8":
        return text
    if packing.codes == "int8":  # it is stored with 128 added
        text += f"mov.b16 half_zero{number}, 128;"
    low, high = f"zero{2 * number}", f"zero{2 * number + 1}"  # negated, for a byte's two nibbles
    text += f"mov.b32 x, {{half_zero{number}, half_zero{number}}};"
    if kind == "bf16":
        text += _times(scale, scale, 6, kind) + _times(low, "x", 127, kind, _SIGNS)
        return text + f"mov.b32 {high}, {low};"
    text += f"or.b32 {low}, x, {_twice(10, kind) | _SIGNS};"
    return text + f"mad.lo.u32 {high}, x, 16, {_twice(6, kind) | _SIGNS};"


def pair(target: str, word: str, place: int, number: int, packing: PackingTraits) -> str:
    """The pair at this place in the word, with the scale and zero point of that number."""
    kind = _IN_PTX[packing.dtype]
    if packing.codes == "fp8":
        text = _fp8(word, place, kind)
    else:
        text = _integers(word, place, number, packing.bits, kind)
    return f"{text}mul.rn.{kind}x2 {target}, x, scale{number};\n"


def _integers(word: str, place: int, number: int, bits: int, kind: str) -> str:
    """A byte's high nibble is not shifted down. It is worth 16 times more, and scaled by less."""
    byte, is_high = divmod(place, 8 // bits)
    mask = (2**bits - 1 << 4 * is_high) * 0x10001
    base, exponent = (0, 127) if kind == "bf16" else (_twice(10, kind), 0)
    return (
        f"shr.b32 x, {word}, {8 * byte}; lop3.b32 x, x, {mask}, {base}, {_AND_OR};"
        f"mov.b32 y, {_twice(exponent - 4 * is_high, kind)};"
        f"fma.rn.{kind}x2 x, x, y, zero{2 * number + is_high};"
    )


def _fp8(word: str, byte: int, kind: str) -> str:
    """Moves the sign to the top, and lines the two mantissas up. That gives the value / 256."""
    shift, selector = 7 if kind == "f16" else 4, 0xA280 + 0x1111 * byte
    text = f"prmt.b32 x, {word}, 0, {selector}; shl.b32 x, x, {shift};"
    text += f"and.b32 x, x, {_SIGNS | 0x007F007F << shift};"
    return text + _times("x", "x", 112, kind) * (kind == "bf16")  # its bias, less fp16's


def _times(target: str, source: str, exponent: int, kind: str, signs: int = 0) -> str:
    return f"mov.b32 y, {_twice(exponent, kind) | signs}; mul.rn.{kind}x2 {target}, {source}, y;"


def _twice(exponent: int, kind: str) -> int:
    """The bits of 2^exponent, in both halves of a word."""
    return (exponent + 127 << 7 if kind == "bf16" else exponent + 15 << 10) * 0x10001
