"""Works out the Gluon kernel's compile-time constants from a problem and a config."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.formats.scaled import BLOCK
from triton_gemm.kernels import resources
from triton_gemm.kernels.arithmetic import accumulator_dtype, as_triton
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper import descriptors
from triton_gemm.kernels.scales import ScaleTraits

WARPGROUP = 4  # warps
_WGMMA_DEPTH_BYTES = 32
_MAX_CACHED = 4096
_SUBTILE_BYTES = 128  # the widest swizzle

# Registers for each (consumer, producer) thread, by the number of consumers. A program is launched
# with their mean. With one consumer that is 128, so the next kernel can start on the same SM.
_REGISTERS = {1: (216, 40), 2: (232, 40), 3: (160, 32)}
_REGISTERS_TO_FIX_UP = 56
_MOST_TO_FIX_UP = 128  # accumulator registers of a thread; with more, ptxas spills them all
_OTHER_REGISTERS, _REGISTERS_FOR_A, _REGISTERS_FOR_A_BIAS = 32, 16, 8  # a bias takes 8 per subtile


@dataclass(frozen=True)
class RoleTraits:
    consumers: int
    numbers: tuple[int, ...]  # of the consumers, and then of the producer
    warps: tuple[int, ...]  # of each role but the first consumer
    registers: tuple[int, ...]  # likewise, for each thread
    starting_registers: int

    @classmethod
    def of(cls, consumers: int) -> "RoleTraits":
        (consumer, producer), others = _REGISTERS[consumers], consumers - 1
        warps, registers = (*[WARPGROUP] * others, 1), (*[consumer] * others, producer)
        mean = (consumers * consumer + producer) // (consumers + 1)
        return cls(consumers, tuple(range(consumers + 1)), warps, registers, mean)


@dataclass(frozen=True)
class MmaTraits:
    depth: int  # of one wgmma, which the accumulators' layout names
    dtype: tl.dtype  # of the accumulators
    registers: int  # that the accumulators take in each thread
    a_transposed: bool
    b_transposed: bool
    a_in_registers: bool
    steps_in_flight: int  # steps whose wgmmas may still be running when the next is issued


@dataclass(frozen=True)
class StoreTraits:
    transposed: bool
    rows: int  # of results, for each consumer
    subtile_n: int  # the columns that are stored at a time
    subtiles: int  # of that width
    last_subtile_n: int  # of a narrower subtile at the end, or 0
    buffers: int  # for each consumer; 0 where TMA cannot store
    staged: int  # which of the epilogue's inputs TMA loads into those buffers, or -1
    prefetched_biases: int  # the subtiles whose bias waits in registers

    @property
    def all_subtiles(self) -> int:
        return self.subtiles + bool(self.last_subtile_n)


@dataclass(frozen=True)
class KernelTraits:
    block_m: int
    block_n: int
    block_k: int
    stages: int
    stage_bytes: int
    shared_bytes: int
    ping_pong: bool  # two consumers take whole tiles in turn: one stores while the other multiplies
    cooperating: int  # the consumers that work on one tile
    rows: int  # for each of them
    widths: tuple[int, ...]  # of the accumulators
    # 2 for the side of a gated product's tile that has `up` in its second half, and otherwise 1.
    row_products: int
    col_products: int
    grouped: str  # the side that offsets divide, or ""
    mirrors: bool  # each tile of a symmetric product is stored twice
    may_store_twice: bool  # two programs that store one element of it would give the same bits
    roles: RoleTraits
    mma: MmaTraits
    scaling: ScaleTraits
    store: StoreTraits


_cached: dict[Hashable, KernelTraits] = {}


def traits_of(problem: Problem, device: Device, config: Config) -> KernelTraits:
    key = problem.kind, device, config
    if (traits := _cached.get(key)) is None:
        if len(_cached) >= _MAX_CACHED:
            _cached.clear()
        traits = _cached[key] = _work_out(problem, device, config)
    return traits


def _work_out(problem: Problem, device: Device, config: Config) -> KernelTraits:
    (a, b, out), consumers = problem.operands, config.num_warps // WARPGROUP
    cooperating = 1 if config.ping_pong else consumers
    rows, elements = config.block_m // cooperating, _accumulated_per_thread(config)
    # One wgmma's accumulator must fit the registers that a thread starts with. A promoted one must
    # fit beside the totals, and Triton has no int8 wgmma that is 256 wide.
    widest = 256 if consumers == 2 and not problem.promotes and a.dtype != torch.int8 else 128
    wide = min(1 << (config.block_n.bit_length() - 1), widest)
    widths = (wide, config.block_n - wide) if config.block_n > wide else (wide,)

    # A narrow wgmma would take longer to read a than to multiply, and none transposes TF32.
    a_in_registers = cooperating > 1 and widths[-1] < wide and not problem.promotes
    a_in_registers |= problem.precision == "tf32" and a.layout == "t"
    # A wgmma that reads a from registers must end before the next step overwrites them. A long step
    # waits too: the other consumer keeps the tensor cores busy, and its stage is refilled sooner.
    waits = a_in_registers or (cooperating == 2 and elements == 128)
    mma = MmaTraits(
        depth=_WGMMA_DEPTH_BYTES // a.dtype.itemsize,
        dtype=as_triton(accumulator_dtype(problem, device)),
        registers=elements * (2 if a.dtype == torch.float64 else 1),
        a_transposed=a.layout == "t",
        b_transposed=b.layout == "t",
        a_in_registers=a_in_registers,
        steps_in_flight=0 if waits else 1,
    )

    stage_bytes, scaling = resources.stage_bytes(problem, config), ScaleTraits.of(problem)
    pipeline_bytes = config.num_stages * stage_bytes + resources.BARRIER_BYTES
    row_products = problem.products if problem.up_is_left else 1
    col_products = problem.products // row_products
    if row_products > 1:  # the halves lie in different warps, and meet in shared memory
        pipeline_bytes += config.block_m * config.block_n * torch.float32.itemsize
    scale_bytes = _scales_held(scaling, config, widths) * torch.float32.itemsize
    pipeline_bytes += max(0, scale_bytes - resources.BARRIER_BYTES // 2)  # the barriers use half

    # The stores get the shared memory that the pipeline leaves.
    subtile_n = min(wide // col_products, _SUBTILE_BYTES // out.dtype.itemsize)
    subtiles, last_n = divmod(config.block_n // col_products, subtile_n)
    column_bytes, buffers = consumers * rows // row_products * out.dtype.itemsize, 0
    # TMA can end a group only between rows. A lone column counts as column-major.
    grouped = problem.groups.side if problem.groups else ""
    if (out.layout == "n" or grouped != "m") and descriptors.why_unstorable(out) is None:
        room_n = (device.shared_bytes - pipeline_bytes) // column_bytes
        buffers = max(1, min(subtiles, (room_n - last_n) // subtile_n))
    biases = min(subtiles + bool(last_n), _room_for_biases(problem, config, a_in_registers))
    store = StoreTraits(
        out.layout == "t", rows // row_products, subtile_n, subtiles, last_n, buffers,
        _staged_input(problem), biases,
    )  # fmt: skip
    shared_bytes = pipeline_bytes + (max(buffers, 1) * subtile_n + last_n) * column_bytes
    # A split product adds its parts' products in an order that depends on the side. An input may be
    # out itself, which one program could read after the other has written it.
    may_store_twice = problem.symmetric and config.kernel != "planes" and not problem.inputs
    return KernelTraits(
        config.block_m, config.block_n, config.block_k, config.num_stages, stage_bytes,
        shared_bytes, config.ping_pong, cooperating, rows, widths, row_products, col_products,
        grouped, problem.symmetric, may_store_twice, RoleTraits.of(consumers), mma, scaling, store,
    )  # fmt: skip


def supports_stream_k(config: Config) -> bool:
    """Whether a consumer has the registers left for stream-K's fix-up."""
    registers, _ = _REGISTERS[config.num_warps // WARPGROUP]
    return _accumulated_per_thread(config) <= min(registers - _REGISTERS_TO_FIX_UP, _MOST_TO_FIX_UP)


def with_stream_k(configs: list[Config]) -> list[Config]:
    return configs + [c.with_option("stream", 1) for c in configs if supports_stream_k(c)]


def _scales_held(scaling: ScaleTraits, config: Config, widths: tuple[int, ...]) -> int:
    """How many scales a program keeps in shared memory."""
    consumers = config.num_warps // WARPGROUP
    if scaling.applies != "each block":  # the columns' scales pass from thread to thread
        return consumers * widths[0] if scaling.applies else 0
    rows = config.block_m if scaling.a_rows == 1 else consumers
    cols = config.block_n if scaling.b_rows == 1 else len(widths)
    return config.num_stages * config.block_k // BLOCK * (rows + cols)


def _staged_input(problem: Problem) -> int:
    """The index of the last full-size input that lies as out does, or -1. TMA loads it.

    It has out's dtype, or is a mask, which fills half of a 16-bit buffer.
    """
    if problem.symmetric:  # a subtile and its mirror image take the buffers in turn
        return -1
    out = problem.out
    dtypes = (out.dtype, torch.int8) if out.dtype.itemsize == 2 else (out.dtype,)
    for i, x in reversed(list(enumerate(problem.inputs))):
        is_alike = (x.form, x.layout) == ("matrix", out.layout) and x.dtype in dtypes
        if is_alike and not (descriptors.why_unstorable(out) or descriptors.why_unstorable(x)):
            return i
    return -1


def _room_for_biases(problem: Problem, config: Config, a_in_registers: bool) -> int:
    """The subtiles whose bias fits in spare registers. Only the plain main loop has any."""
    is_plain = config.kernel != "planes" and not problem.promotes and problem.arithmetic != "fp64"
    if not (is_plain and problem.inputs) or problem.inputs[0].form == "matrix":
        return 0
    if problem.up or problem.symmetric:
        return 0
    registers, _ = _REGISTERS[config.num_warps // WARPGROUP]
    taken = _accumulated_per_thread(config) + _OTHER_REGISTERS + _REGISTERS_FOR_A * a_in_registers
    return max(0, registers - taken) // _REGISTERS_FOR_A_BIAS


def _accumulated_per_thread(config: Config) -> int:
    return int(resources.results_per_thread(config)) * (2 if config.ping_pong else 1)
