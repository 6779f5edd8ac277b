"""What is compiled into the cluster kernel."""

from dataclasses import dataclass

import torch
import triton.language as tl

from triton_gemm.core.operand import round_up
from triton_gemm.core.problem import DTYPE_NAMES, Problem
from triton_gemm.kernels.arithmetic import as_triton
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper.cluster import configs
from triton_gemm.kernels.hopper.cluster.geometry import Arrangement
from triton_gemm.kernels.hopper.gluon.traits import WARPGROUP
from triton_gemm.kernels.packed import PackingTraits
from triton_gemm.kernels.resources import WGMMA_ROWS
from triton_gemm.kernels.scales import ScaleTraits

# By the number of consumers, and of programs on an SM: the registers that each thread starts with,
# and those that a consumer's take over from the producers'. With (1, 1), the next kernel can start
# on the same SM.
_REGISTERS = {
    (1, 1): (128, 216), (2, 1): (168, 240), (3, 1): (128, 160),
    (1, 4): (64, 96), (2, 2): (80, 104),
}  # fmt: skip
_ROOMY = 80  # registers, beside the accumulators, for chunks of four wgmmas
# A partition's warps share one copy of the code, and their number is a power of two.
_PARTITIONS = {1: (4,), 2: (8,), 3: (8, 4)}
_IN_PTX = DTYPE_NAMES | {torch.float16: "f16", torch.float32: "tf32"}


@dataclass(frozen=True)
class ClusterTraits:
    operand_types: str  # as wgmma names them
    out_dtype: tl.dtype
    stores_by_tma: bool
    scaling: ScaleTraits
    packing: PackingTraits | None  # if a is a quantised weight
    chunk: int  # the wgmmas that it is unpacked for at a time
    has_gate: bool
    a_bytes: int  # of a stage
    row_bytes: int  # that each of b's rows has in a stage
    b_place: int  # among the kernel's descriptors
    block_m: int
    block_k: int
    widths: range
    ping_pong: bool  # two consumers take whole tiles in turn: one stores while the other multiplies
    cooperating: int  # the consumers that work on one tile
    blocks: int  # of 64 rows, that each of them has: 1 or 2
    subtile_n: int
    per_thread: int  # of a subtile's elements
    across: int  # the subtiles in each block, at the greatest width
    may_split: bool
    starts_from_addend: bool
    a_in_boxes: bool  # it is not K-major
    b_in_boxes: bool
    out_transposed: bool
    partitions: tuple[int, ...]  # the consumers' warps
    roles: tuple[int, ...]  # 0 for the producers, and then `partitions`
    registers: tuple[int, ...]  # for each thread of those partitions
    starting_registers: int

    @classmethod
    def of(cls, problem: Problem, config: Config, arrangement: Arrangement) -> "ClusterTraits":
        """Any swap of `problem`'s operands has been made already."""
        binary, consumers = configs.binary_of(config), arrangement.consumers
        packing = problem.packing
        widest = arrangement.widest if packing else binary.widest[configs.Work.of(problem)]
        cooperating, partitions = 1 if binary.ping_pong else consumers, _PARTITIONS[consumers]
        assert sum(partitions) == WARPGROUP * consumers
        (a, b, out), (starting, registers) = (
            problem.operands,
            _REGISTERS[consumers, binary.resident],
        )
        by_blocks = problem.epilogue.is_by_blocks
        subtile_n = arrangement.unit if by_blocks else binary.subtile_n
        return cls(
            operand_types=f"{_IN_PTX[a.dtype]}.{_IN_PTX[b.dtype]}",
            out_dtype=as_triton(out.dtype),
            stores_by_tma=arrangement.stores_by_tma,
            scaling=ScaleTraits.of(problem),
            packing=packing and PackingTraits.of(packing, a.dtype),
            chunk=4 if registers - widest // 2 >= _ROOMY else 2,
            has_gate=problem.up is not None,
            a_bytes=arrangement.a_bytes,
            row_bytes=arrangement.row_bytes,
            b_place=0 if packing else 1,
            block_m=binary.rows,
            block_k=config.block_k,
            widths=range(arrangement.narrowest, widest + 1, arrangement.unit),
            ping_pong=binary.ping_pong,
            cooperating=cooperating,
            blocks=binary.rows // cooperating // WGMMA_ROWS,
            subtile_n=subtile_n,
            per_thread=WGMMA_ROWS * subtile_n // (32 * WARPGROUP),
            across=round_up(widest, subtile_n) // subtile_n,
            may_split=binary.may_split and configs.may_split(problem),
            starts_from_addend=configs.starts_from_addend(problem),
            a_in_boxes=a.layout == "t",
            b_in_boxes=arrangement.b_in_boxes,
            out_transposed=arrangement.unit == 8,
            partitions=partitions,
            roles=(0, *partitions),
            registers=(registers,) * len(partitions),
            starting_registers=starting,
        )
