"""Seeded random products. Saved timings belong to these shapes, so keep the order of the draws."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from triton_gemm.epilogues.activations import ACTIVATIONS
from triton_gemm.kernels.padded import round_up
from triton_gemm.workloads.case import LAYOUTS, Case

_LONGEST_SIDE = 16384
_COMMON_LAYOUTS = ("nn", "nt", "nt", "tn")
_MODEL_WIDTHS = (
    384, 512, 576, 640, 768, 896, 960, 1024, 1152, 1280, 1536, 1792, 2048, 2304, 2560, 2880, 3072,
    3584, 4096, 4864, 5120, 5632, 6144, 7168, 8192, 8960, 11008,
)  # fmt: skip
# The widths of the model, its keys and its MLP, in Llama-3.2-1B and Llama-3-8B.
_LLAMAS = ((2048, 512, 8192), (4096, 1024, 14336))


def mixed_cases(seed: int) -> Iterator[Case]:
    """300 products across dtypes, layouts, batches and epilogues, to benchmark against torch."""
    draw = random.Random(seed)

    def plain(dtype: str) -> Case:
        return _case(draw, _sides(draw, 2**38), dtype, LAYOUTS, aligned=0.7)

    def batched(dtype: str) -> Case:
        return _batched(draw, dtype, LAYOUTS)

    def layer(dtype: str) -> Case:
        product = draw.choice(["linear", "linear", "gated"])
        words = ["bias"] * draw.randint(0, 1) + [draw.choice(list(ACTIVATIONS))]
        if product == "linear":
            words = draw.choice(
                [words, words, ["bias"], ["bias", "residual"], [*words, "residual"]]
            )
        case = _case(draw, _sides(draw, 2**37), dtype, ["nt"], aligned=0.85)
        return replace(case, op="+".join([product, *words]))

    def narrow(dtype: str) -> Case:
        op = draw.choice(["scaled+tensor", "scaled+row", "scaled+row+bias", "scaled+block"])
        return _narrow(_sides(draw, 2**38), dtype, op)

    def grouped(dtype: str) -> Case:
        m, n, k = _sides(draw, 2**37)
        n, k = (round_up(min(side, 4096), 64) for side in (n, k))
        layout, groups = draw.choice(["nn", "nt"]), 1 + _logarithmic(draw, 63)
        return Case(max(m, groups), n, k, dtype, layout, groups, "grouped", "")

    dtypes_16 = ["bf16", "fp16"]
    for suite, count, dtypes, kind in (
        ("16-bit", 100, dtypes_16, plain),
        ("16-bit batches", 30, dtypes_16, batched),
        ("16-bit layers", 45, dtypes_16, layer),
        ("float32", 30, ["fp32"], plain),
        ("tf32", 20, ["tf32"], plain),
        ("float64", 15, ["fp64"], plain),
        ("wider batches", 15, ["fp32", "fp32", "tf32", "fp64"], batched),
        ("wider layers", 10, ["fp32", "tf32"], layer),
        ("fp8", 17, ["e4m3"], narrow),
        ("int8", 10, ["int8"], narrow),
        ("grouped", 8, ["bf16"], grouped),
    ):
        for _ in range(count):
            yield replace(kind(draw.choice(dtypes)), suite=suite)


def layer_cases(seed: int) -> Iterator[Case]:
    """80 bf16 products of linear layers: forward (nt), and the gradients of input and weight."""
    draw = random.Random(seed)
    for _ in range(80):
        tokens = round(2 ** draw.uniform(4, 13.5))
        n, k = (draw.choice(_MODEL_WIDTHS) for _ in "nk")
        layout = draw.choice(("nt", "nt", "nn", "tn"))
        # A weight's gradient sums over the tokens.
        m, n, k = (k, n, round_up(tokens, 8)) if layout == "tn" else (tokens, n, k)
        yield Case(m, n, k, "bf16", layout, 1, "mm", "layers")


def prefill_cases(seed: int) -> Iterator[Case]:
    """Two Llamas' four shapes of projection, each for 8 prompts of 64 to 3,000 tokens."""
    draw = random.Random(seed)
    for width, keys, mlp in _LLAMAS:
        for n, k in ((width, width), (keys, width), (mlp, width), (width, mlp)):
            for _ in range(8):
                tokens = log_uniform(draw, 64, 3000)
                yield Case(tokens, n, k, "bf16", "nt", 1, "mm", "prefill")


def weight_only_cases(seed: int, suite: str) -> Iterator[Case]:
    """60 layers of models' widths with quantised weights: 20 in each range of rows."""
    draw = random.Random(seed)
    for rows in [(1, 16), (17, 128), (512, 4096)] * 20:
        n, k = (draw.choice([x for x in _MODEL_WIDTHS if x >= 1024]) for _ in "nk")
        dtype = f"bf16*{draw.choice(('int4', 'int4', 'int8', 'fp8'))}"
        yield Case(log_uniform(draw, *rows), n, k, dtype, "nt", 1, "mm", suite)


def less_work_cases(seed: int) -> Iterator[Case]:
    """Eight for each of the suites `symmetric`, `symmetric-fp32`, `complex` and `long-k`."""
    draw = random.Random(seed)

    def size(least: int, most: int) -> int:
        unit = draw.choice((8, 128, 256))
        return max(least, log_uniform(draw, least, most) // unit * unit)

    for _ in range(8):
        for dtype, suite in (("bf16", "symmetric"), ("fp32", "symmetric-fp32")):
            side, layout = size(2048, 8192), draw.choice(("nt", "tn"))
            yield Case(side, side, size(2048, 14336), dtype, layout, 1, "symmetric", suite)
        m, n, k = (size(2048, 8192) for _ in "mnk")
        yield Case(m, n, k, "complex64", draw.choice(("nn", "nt", "tn")), 1, "mm", "complex")
        m, n, k = size(512, 2048), size(512, 2048), size(100_000, 1_000_000)
        yield Case(m, n, k, "fp32", draw.choice(("nn", "nt", "tn")), 1, "mm", "long-k")


def symmetric_cases() -> Iterator[Case]:
    """For fitting: 16-bit symmetric products, from where a triangle starts to pay."""
    draw = random.Random(200)
    for least, most in [(512, 2048), (2048, 3072), (2048, 8192)] * 32:
        side, k = (
            log_uniform(draw, *limits) // (unit := draw.choice((8, 128, 256))) * unit
            for limits in ((least, most), (512, 14336))
        )
        yield Case(side, side, k, "bf16", draw.choice(("nt", "tn")), 1, "symmetric", "")


def packed_cases() -> Iterator[Case]:
    """For fitting: layers with quantised weights, most of them with few rows."""
    draw = random.Random(100)
    for _ in range(420):
        m = log_uniform(draw, *draw.choice([(1, 16), (8, 128), (17, 128), (128, 4096)]))
        n, k = (round_up(log_uniform(draw, 2000, most), 128) for most in (40000, 20000))
        if draw.random() < 0.25:
            n, k = (draw.choice(_MODEL_WIDTHS) for _ in "nk")
        while n * k > 2**27 or m * n * k > 2**37:
            n, k = (n // 2, k) if draw.random() < 0.5 else (n, k // 2)
        format = draw.choice(("int4", "int4", "int4", "int8", "fp8"))
        op = "gated+silu" if format == "int4" and draw.random() < 0.1 else "mm"
        yield Case(m, round_up(n, 8), round_up(k, 8), f"bf16*{format}", "nt", 1, op, "")


def baseline_cases(seed: int) -> Iterator[Case]:
    """Products that one of torch's operators computes: any at all, and those that models have."""
    draw = random.Random(seed)
    for case in mixed_cases(seed):
        if case.op.startswith(("linear", "gated")):
            case = replace(case, op="linear+bias")
        if case.op != "scaled+block":
            yield replace(case, dtype=case.dtype.replace("fp16", "bf16"))
    for case in chain(layer_cases(seed), prefill_cases(seed)):
        has_bias = case.layout == "nt" and draw.random() < 0.3
        yield replace(case, op="linear+bias") if has_bias else case
    for case in layer_cases(seed + 1000):
        yield replace(case, dtype=draw.choice(["fp32", "fp32", "tf32"]))
    for case in islice(prefill_cases(seed + 1000), 0, None, 4):
        op = draw.choice(["scaled+row", "scaled+tensor", "scaled+row+fast", "scaled+tensor+fast"])
        yield replace(case, dtype="e4m3", op=op)
    for _ in range(5):
        yield from _beside_the_layers(draw)


def _beside_the_layers(draw: random.Random) -> Iterator[Case]:
    """Decoding, long batches, adapters, attention, experts and the vocabulary."""
    width, inner = (draw.choice(_MODEL_WIDTHS) for _ in "nk")
    tokens, rank = 8 * log_uniform(draw, 16, 2048), 2 ** draw.randint(3, 7)
    many = 8 * log_uniform(draw, 1024, 8192)
    first, second = (draw.choice(_MODEL_WIDTHS[:12]) for _ in "nk")
    vocabulary = draw.choice([8, 8, 1]) * log_uniform(draw, 4000, 16000) * draw.choice([1, 1, 3])
    for m, n, k, layout in (
        (1, width, inner, "nt"),
        (log_uniform(draw, 1, 32), inner, width, "nt"),
        (many, first, second, draw.choice(["nt", "nn"])),
        (first, second, many, "tn"),
        draw.choice([(tokens, rank, width, "nt"), (tokens, width, rank, "nt")]),
        draw.choice([(rank, width, tokens, "tn"), (width, rank, tokens, "tn")]),
        (log_uniform(draw, 1, 2048), vocabulary, first, "nt"),
    ):
        yield Case(m, n, k, "bf16", layout, 1, "mm", "")
    heads, length = 2 ** draw.randint(3, 8), log_uniform(draw, 64, 1024)
    length, head = round_up(length, draw.choice([1, 8, 64])), draw.choice([64, 128])
    sides = draw.choice([(length, length, head, "nt"), (length, head, length, "nn")])
    yield Case(*sides[:3], draw.choice(["bf16", "bf16", "fp32"]), sides[3], heads, "bmm", "")
    experts, layout = 2 ** draw.randint(3, 7), draw.choice(["nt", "nn"])
    routed = log_uniform(draw, 128, 32768)
    yield Case(routed, first, second, "bf16", layout, experts, "grouped", "")


def held_out_cases() -> Iterator[Case]:
    """Shapes that score the model. Once they have guided a change, fit on them and draw anew."""
    return _of_any_size(seed=9)


def _of_any_size(seed: int) -> Iterator[Case]:
    """Half have sides that are uniform, and half uniform in their logarithm."""
    draw = random.Random(seed)
    for number in range(100):
        side = _uniform if number % 2 else _logarithmic
        yield _case(draw, [side(draw, _LONGEST_SIDE) for _ in "mnk"], "bf16", LAYOUTS)


def fitting_cases() -> Iterator[Case]:
    held_out = {(case.m, case.n, case.k) for case in held_out_cases()}
    drawn = chain(
        _drawn_for_fitting(),
        _corners(),
        _of_any_size(4),
        _few_waves(),
        _as_mixed(),
        _extremes(),
        _of_any_size(6),
        _as_models_have(),
        _ragged_fp8(),
        _float32_layers(),
        _long_batches(),
    )
    return (case for case in drawn if (case.m, case.n, case.k) not in held_out)


def _drawn_for_fitting() -> Iterator[Case]:
    draw = random.Random(1)

    def sides() -> list[int]:
        kinds = draw.choices([_logarithmic, _uniform, _round], [5, 3, 2], k=3)
        return [kind(draw, 6144 if kind is _uniform else _LONGEST_SIDE) for kind in kinds]

    def thin() -> list[int]:
        return draw.sample([_logarithmic(draw, most) for most in (96, *[_LONGEST_SIDE] * 2)], 3)

    def any_size() -> list[int]:
        return [_logarithmic(draw, _LONGEST_SIDE) for _ in "mnk"]

    def layer_sized() -> list[int]:
        """As in training a large model: a tenth of a millisecond to several, at the power limit."""
        while True:
            unit = draw.choice([1, 128, 256])
            drawn = [round(1024 * 2 ** draw.uniform(0, 6.5) / unit) * unit for _ in "mnk"]
            if 2**35 < math.prod(drawn) < 2**41 and math.prod(drawn) < 2**30 * min(drawn):
                return drawn

    for _ in range(470):
        yield _case(draw, sides(), "bf16", LAYOUTS)
    for _ in range(24):
        row = [1, _logarithmic(draw, _LONGEST_SIDE), _uniform(draw, _LONGEST_SIDE)]
        yield _case(draw, row, "bf16", ["nt", "nt", "nn"])
    for _ in range(70):
        yield _batched(draw, "bf16", ["nn", "nt"])
    for dtype, count in (("fp32", 130), ("ieee", 60), ("tf32", 100), ("fp64", 24)):
        for _ in range(count):
            yield _case(draw, [min(side, 4096) for side in sides()], dtype, _COMMON_LAYOUTS)
    for _ in range(70):  # sizes at which float32's fastest route changes
        crossing = [32 * _logarithmic(draw, 128), 32 * _logarithmic(draw, 128)]
        crossing.append(64 * _logarithmic(draw, 256))
        batch = draw.choice([1, 1, 1, 16]) if math.prod(crossing) < 2**28 else 1
        yield _case(draw, crossing, "fp32", _COMMON_LAYOUTS, batch)
    for _ in range(300):
        yield _case(draw, thin(), "bf16", LAYOUTS)
    for _ in range(200):
        yield _case(draw, any_size(), "bf16", LAYOUTS)
    for _ in range(30):
        yield _case(draw, [_uniform(draw, 12288) for _ in "mnk"], "bf16", LAYOUTS)
    for _ in range(146):
        for kind in (sides, sides, sides, thin, thin, any_size, any_size, any_size):
            yield _case(draw, kind(), "bf16", LAYOUTS)
        yield _batched(draw, "bf16", LAYOUTS)
    for _ in range(100):
        yield _case(draw, layer_sized(), "bf16", _COMMON_LAYOUTS, aligned=0.85)
    yield from _of_any_size(seed=3)


def _corners() -> Iterator[Case]:
    """Kinds of product that the other draws seldom reach."""
    draw = random.Random(5)

    between = partial(log_uniform, draw)

    def one_side(least: int, most: int) -> list[int]:
        return [*draw.sample([between(least, most), between(256, 8192)], 2), between(256, 8192)]

    def small_result() -> list[int]:
        return [between(4, 400), between(4, 400), between(1024, _LONGEST_SIDE)]

    def thin_batch(dtype: str) -> Case:
        sides = draw.sample([between(1, 4), between(4, 512), between(16, 512)], 3)
        batch = between(4, min(4096, 2**26 // math.prod(sorted(sides)[1:])))
        return _case(draw, sides, dtype, _COMMON_LAYOUTS, batch, aligned=0.7)

    for dtype, count, sides in (
        ("fp64", 90, lambda: _sides(draw, 2**35)),
        ("fp64", 30, lambda: one_side(16, 4096)),
        ("fp64", 15, small_result),
        ("tf32", 45, lambda: _sides(draw, 2**37)),
        ("tf32", 40, lambda: one_side(1, 64)),
        ("tf32", 10, small_result),
        ("fp32", 30, small_result),
        ("fp32", 25, lambda: one_side(1, 64)),
        ("bf16", 25, lambda: one_side(1, 4)),
    ):
        for _ in range(count):
            yield _case(draw, sides(), dtype, LAYOUTS, aligned=0.7)
    for dtype, count in (("bf16", 45), ("fp32", 25), ("tf32", 15), ("fp64", 15)):
        for _ in range(count):
            yield thin_batch(dtype)
    for dtype in ("fp32", "tf32", "fp64") * 15:
        yield _batched(draw, dtype, _COMMON_LAYOUTS)
    for _ in range(240):  # about one wave of tiles
        yield _case(draw, one_side(32, 1536), "bf16", _COMMON_LAYOUTS, aligned=1)
    for dtype in ("e4m3", "e4m3", "int8") * 45:
        op = draw.choice(["scaled+row", "scaled+row", "scaled+block"])
        yield _narrow(draw.choice([_sides(draw, 2**38), one_side(1, 4096)]), dtype, op)
    for dtype in ("fp32", "tf32") * 40:  # a K of a step or two
        m, n, k = between(6, 512), between(6, 512), between(2, 32)
        yield _case(draw, [m, n, k], dtype, _COMMON_LAYOUTS, between(8, 2**25 // (m * n)))
    for _ in range(40):  # where either operand may be transposed
        yield _case(draw, one_side(16, 4096), "tf32", ["tn"], aligned=1)


def _few_waves() -> Iterator[Case]:
    """Aligned products of 10 to 200 us, where tile quantisation and split-K decide the speed."""
    draw = random.Random(7)

    def long_enough() -> list[int]:
        while True:
            m, n, k = sides = _sides(draw, 2**36)
            if min(sides) >= 24 and (m * n * k > 2**32 or (m + n) * k > 2**24):
                return sides

    for _ in range(320):
        yield _case(draw, long_enough(), "bf16", LAYOUTS, aligned=1)


def _extremes() -> Iterator[Case]:
    """Large products on CUDA cores, very large 16-bit ones, and thin unaligned float32."""
    draw = random.Random(8)
    for dtype, count, least, most in (("ieee", 40, 1500, 5000), ("bf16", 8, 8000, 18000)):
        for _ in range(count):
            sides = [draw.randint(least, most) for _ in "mnk"]
            yield _case(draw, sides, dtype, LAYOUTS, aligned=0.3)
    for dtype in ("tf32", "tf32", "fp32") * 70:
        sides = draw.sample([draw.randint(17, 160), _uniform(draw, 8192)], 2)
        yield _case(draw, [*sides, _uniform(draw, 8192)], dtype, LAYOUTS, aligned=0.15)


def _as_mixed() -> Iterator[Case]:
    """Plain products as `mixed_cases` draws them, on seeds that no record will take."""
    for seed in range(100, 106):
        for case in mixed_cases(seed):
            if case.suite in ("tf32", "float32", "float64"):
                yield case
            elif case.suite == "16-bit" and seed < 103:  # the other draws have many of these
                yield replace(case, dtype="bf16")


def _as_models_have() -> Iterator[Case]:
    """The suites `layers` and `prefill`, on seeds that no record will take."""
    for seed in (*range(100, 104), 111):
        yield from chain(layer_cases(seed), prefill_cases(seed))


def _ragged_fp8() -> Iterator[Case]:
    """The forward products of such layers, in FP8."""
    draw = random.Random(10)
    for case in chain(layer_cases(104), prefill_cases(104), layer_cases(105)):
        if case.layout == "nt":
            op = draw.choice(["scaled+row", "scaled+tensor", "scaled+row+fast"])
            yield replace(case, dtype="e4m3", op=op)


def _float32_layers() -> Iterator[Case]:
    forward = (
        case for seed in (106, 107, 108) for case in layer_cases(seed) if case.layout == "nt"
    )
    yield from (replace(case, dtype="tf32") for case in forward)
    yield from (replace(case, dtype="fp32") for seed in (109, 110) for case in layer_cases(seed))


def _long_batches() -> Iterator[Case]:
    """The gradients of small weights, which sum over many tokens."""
    draw = random.Random(11)
    for _ in range(50):
        m, n = (draw.choice(_MODEL_WIDTHS[:12]) for _ in "mn")
        yield Case(m, n, 8 * log_uniform(draw, 512, 8192), "bf16", "tn", 1, "mm", "")


def _sides(draw: random.Random, most: int) -> list[int]:
    """Random M, N and K whose product is at most `most`."""
    while True:
        kinds = draw.choices([_logarithmic, _uniform, _round], [4, 3, 3], k=3)
        drawn = [kind(draw, 8192 if kind is _uniform else _LONGEST_SIDE) for kind in kinds]
        if math.prod(drawn) <= most:
            return drawn


def _narrow(sides: list[int], dtype: str, op: str) -> Case:
    """An 8-bit case, with sizes that torch's own kernels accept."""
    (m, n, k), unit = sides, 512 if op == "scaled+block" else 16
    m, n, k = round_up(m + 16, 4), round_up(n, min(unit, 128)), round_up(k, unit)
    return Case(m, n, k, dtype, "nt", 1, "mm" if dtype == "int8" else op, "")


def _batched(draw: random.Random, dtype: str, layouts: Sequence[str]) -> Case:
    m, n, k = (_logarithmic(draw, draw.choice([8, 512, 1024])) for _ in "mnk")
    batch = 1 + _logarithmic(draw, min(2**17, 2**27 // (m * n + m * k + k * n)))
    return _case(draw, [m, n, k], dtype, layouts, batch)


def _case(
    draw: random.Random,
    sides: list[int],
    dtype: str,
    layouts: Sequence[str],
    batch: int = 1,
    aligned: float = 0.5,
) -> Case:
    """A fraction `aligned` have aligned sizes, as real ones do. A row-major A may have any M."""
    layout = draw.choice(layouts)
    if draw.random() < aligned:
        free = 1 if layout[0] == "n" else 0
        sides[free:] = [round_up(side, 8) for side in sides[free:]]
    return Case.parse_shape("x".join(map(str, sides)), dtype=dtype, layout=layout, batch=str(batch))


def _uniform(draw: random.Random, most: int) -> int:
    return draw.randint(1, most)


def _logarithmic(draw: random.Random, most: int) -> int:
    return log_uniform(draw, 1, most)


def log_uniform(draw: random.Random, least: int, most: int) -> int:
    return round(least * (most / least) ** draw.random())


def _round(draw: random.Random, most: int) -> int:
    return min(most, draw.choice([2, 3]) * 2 ** draw.randint(4, 12))
