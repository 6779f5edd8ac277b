"""From a config to all that the Gluon kernel has compiled in."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
import triton.language as tl

from triton_gemm import scales
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import resources
from triton_gemm.kernels.arithmetic import as_triton, sums_dtype
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper import descriptors

WARPGROUP = 4  # warps
_WGMMA_DEPTH_BYTES = 32
_MAX_DESIGNS = 4096
_STRIP_BYTES = 128  # the widest swizzle

# For each thread of a consumer and of the loader, by the number of consumers. A program starts
# with their mean. With one consumer that is 128, so the next kernel can start beside it.
_REGISTERS = {1: (216, 40), 2: (232, 40), 3: (160, 32)}
_REGISTERS_TO_COMBINE = 56
_MOST_SUMS_TO_COMBINE = 128  # for a thread; with more, ptxas spills them all
_OTHER_REGISTERS, _REGISTERS_FOR_A, _REGISTERS_FOR_A_BIAS = 32, 16, 8  # the last for each strip


@dataclass(frozen=True)
class Design:
    block_m: int
    block_n: int
    block_k: int
    wgmma_k: int  # the depth of one wgmma, which the layout of the sums names
    num_stages: int
    consumers: int
    turns: bool  # the consumers take whole tiles in turn, so one stores while the other multiplies
    sharers: int  # the consumers that work on one tile
    rows: int  # for each of them
    widths: tuple[int, ...]  # of the accumulators
    # 2 for the side of a gated product's tile that has `up` in its second half, and otherwise 1.
    row_ways: int
    col_ways: int
    grouped: str  # the side that offsets cut, or ""
    sums_type: tl.dtype
    a_in_registers: bool
    steps_in_flight: int  # while the next is issued
    sum_registers: int  # of a thread
    stage_bytes: int
    registers: int
    loader_registers: int
    a_transposed: bool
    b_transposed: bool
    out_transposed: bool
    out_rows: int  # of results, for each consumer
    strip_n: int  # the columns that are stored at a time
    strips: int  # of that width
    last_strip_n: int  # of a narrower strip at the end, or 0
    store_buffers: int  # for each consumer; 0 where TMA cannot store
    staged: str  # the term that TMA loads into those: "addend", "residual" or ""
    biases_ahead: int  # the strips whose bias waits in registers
    shared_bytes: int

    @classmethod
    def of(cls, problem: Problem, device: Device, config: Config) -> "Design":
        key = problem.kind, device, config
        if (design := _designs.get(key)) is None:
            if len(_designs) >= _MAX_DESIGNS:
                _designs.clear()
            design = _designs[key] = cls._work_out(problem, device, config)
        return design

    @classmethod
    def _work_out(cls, problem: Problem, device: Device, config: Config) -> "Design":
        a, b, out = problem.operands
        consumers, turns = config.num_warps // WARPGROUP, bool(config.option("turns"))
        sharers = 1 if turns else consumers
        rows = config.block_m // sharers
        # One wgmma's sums must fit the registers that a thread starts with.
        # Promoted ones must fit beside the totals, and Triton has no int8 wgmma that is 256 wide.
        widest = 256 if consumers == 2 and not problem.promotes and a.dtype != torch.int8 else 128
        wide = min(1 << (config.block_n.bit_length() - 1), widest)
        widths = (wide, config.block_n - wide) if config.block_n > wide else (wide,)
        stage_bytes = resources.stage_bytes(problem, config)

        # A narrow wgmma would take longer to read a than to multiply, and none transposes TF32.
        a_in_registers = sharers > 1 and widths[-1] < wide and not problem.promotes
        a_in_registers |= problem.precision == "tf32" and a.layout == "t"

        # A step that reads our registers must end before the next. So may a long one, while the
        # other consumer keeps the tensor cores busy, and then its stage is refilled sooner.
        waits = a_in_registers or (sharers == 2 and _sums_per_thread(config) == 128)

        # The stores get the shared memory that the ring leaves.
        ring_bytes = config.num_stages * stage_bytes + resources.BARRIER_BYTES
        ways = problem.epilogue.ways
        row_ways, col_ways = (ways, 1) if problem.epilogue.up_is_left else (1, ways)
        if row_ways > 1:  # the halves lie in different warps, and meet in shared memory
            ring_bytes += config.block_m * config.block_n * torch.float32.itemsize
        scale_bytes = _scales_held(problem, config, widths) * torch.float32.itemsize
        ring_bytes += max(0, scale_bytes - resources.BARRIER_BYTES // 2)  # barriers leave that much
        out_rows = rows // row_ways
        strip_n = min(wide // col_ways, _STRIP_BYTES // out.dtype.itemsize)
        strips, last_n = divmod(config.block_n // col_ways, strip_n)
        column_bytes, buffers = consumers * out_rows * out.dtype.itemsize, 0
        # TMA can end a group only between rows. A lone column counts as column-major.
        ends_groups = out.layout == "n" or not (problem.groups and problem.groups.side == "m")
        if ends_groups and descriptors.why_unstorable(out) is None:
            room_n = (device.shared_bytes - ring_bytes) // column_bytes
            buffers = max(1, min(strips, (room_n - last_n) // strip_n))
        buffered_n = max(buffers, 1) * strip_n + last_n

        return cls(
            block_m=config.block_m,
            block_n=config.block_n,
            block_k=config.block_k,
            wgmma_k=_WGMMA_DEPTH_BYTES // a.dtype.itemsize,
            num_stages=config.num_stages,
            consumers=consumers,
            turns=turns,
            sharers=sharers,
            rows=rows,
            widths=widths,
            row_ways=row_ways,
            col_ways=col_ways,
            grouped=problem.groups.side if problem.groups else "",
            sums_type=as_triton(sums_dtype(problem, device)),
            a_in_registers=a_in_registers,
            steps_in_flight=0 if waits else 1,
            sum_registers=_sums_per_thread(config) * (2 if a.dtype == torch.float64 else 1),
            stage_bytes=stage_bytes,
            registers=_REGISTERS[consumers][0],
            loader_registers=_REGISTERS[consumers][1],
            a_transposed=a.layout == "t",
            b_transposed=b.layout == "t",
            out_transposed=out.layout == "t",
            out_rows=out_rows,
            strip_n=strip_n,
            strips=strips,
            last_strip_n=last_n,
            store_buffers=buffers,
            staged=_staged_term(problem),
            biases_ahead=min(
                strips + bool(last_n), _room_for_biases(problem, config, a_in_registers)
            ),
            shared_bytes=ring_bytes + buffered_n * column_bytes,
        )

    @property
    def all_strips(self) -> int:
        return self.strips + bool(self.last_strip_n)

    @property
    def starting_registers(self) -> int:
        return (self.consumers * self.registers + self.loader_registers) // (self.consumers + 1)


_designs: dict[Hashable, Design] = {}


def can_stream(config: Config) -> bool:
    """Whether a consumer has the registers left to add up a cut tile."""
    registers, _ = _REGISTERS[config.num_warps // WARPGROUP]
    return _sums_per_thread(config) <= min(registers - _REGISTERS_TO_COMBINE, _MOST_SUMS_TO_COMBINE)


def with_streams(configs: list[Config]) -> list[Config]:
    return [
        *configs,
        *(config.with_option("stream", 1) for config in configs if can_stream(config)),
    ]


def _scales_held(problem: Problem, config: Config, widths: tuple[int, ...]) -> int:
    """In shared memory."""
    consumers = config.num_warps // WARPGROUP
    if problem.scales is None:
        return 0
    if not problem.scales.blockwise:  # the columns' pass from thread to thread
        return consumers * widths[0]
    rows = config.block_m if problem.scales.a.lines == 1 else consumers
    cols = config.block_n if problem.scales.b.lines == 1 else len(widths)
    return config.num_stages * config.block_k // scales.BLOCK * (rows + cols)


def _staged_term(problem: Problem) -> str:
    """A matrix that lies as out does."""
    out = problem.out
    for name in ("residual", "addend"):
        term = getattr(problem.epilogue, name)
        is_alike = term and (term.form, term.dtype, term.layout) == (
            "matrix",
            out.dtype,
            out.layout,
        )
        if is_alike and not (descriptors.why_unstorable(out) or descriptors.why_unstorable(term)):
            return name
    return ""


def _room_for_biases(problem: Problem, config: Config, a_in_registers: bool) -> int:
    addend = problem.epilogue.addend
    if (
        addend is None
        or addend.form == "matrix"
        or problem.epilogue.up
        or config.kernel == "planes"
        or problem.promotes
        or problem.a.dtype == torch.float64
    ):
        return 0
    registers, _ = _REGISTERS[config.num_warps // WARPGROUP]
    taken = _sums_per_thread(config) + _OTHER_REGISTERS + _REGISTERS_FOR_A * a_in_registers
    return max(0, registers - taken) // _REGISTERS_FOR_A_BIAS


def _sums_per_thread(config: Config) -> int:
    return int(resources.results_per_thread(config)) * (2 if config.option("turns") else 1)
